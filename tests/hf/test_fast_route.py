"""The fast route equals transformers' own forward, and steps aside wherever it might not."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import flashcomm
from flashcomm import Config
from flashcomm.hf.native.run import NativeRun, _Host
from flashcomm.hf.sample_run import relative_error, trial
from model_pairs import pair
from ranks import c10d, shm
from tiny_models import CACHE, CONFIGS, assert_matches, tiny, token_ids

IDS = token_ids(2, 6)
FAMILIES = [*CONFIGS, "mistral", "mixtral", "phi3", "granite", "gemma2", "gemma3_text"]


@contextlib.contextmanager
def native_runs():
    """A list of how many layers each call of the native decoder has run."""
    runs, run = [], NativeRun.run

    def counted(self, first, x, calls, ctx):
        if (out := run(self, first, x, calls, ctx)) is not None:
            runs.append(len(calls))
        return out

    with mock.patch.object(NativeRun, "run", counted):
        yield runs


def fast_layers(model, **inputs):
    with native_runs() as runs:
        model(IDS, **inputs)
    return sum(runs)


def routes(model):
    return list(flashcomm.explain(model).layers.values())


@pytest.mark.versions
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_these_families_takes_it(tp, family):
    whole, model = pair(family, tp, "off")
    assert set(routes(model)) == {"fast route"}
    assert fast_layers(model) == len(whole.model.layers)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_padded_prefill_more_tokens_and_steps_are_one_call_each_with_no_python_block(tp, family):
    ids, mask = token_ids(3, 151), torch.ones(3, 151, dtype=torch.long)
    mask[1, :70] = mask[2, 9:12] = 0
    for fc1 in ("off", "on"):
        whole, model = pair(family, tp, fc1)
        caches = {each: {} for each in (model, whole)}
        for start, stop in [(0, 139), (139, 147), (147, 149), (149, 150), (150, 151)]:
            with native_runs() as runs, mock.patch.object(_Host, "call_block", None):
                outs = [each(ids[:, start:stop], mask[:, :stop], use_cache=True, **caches[each]) for each in caches]
            caches = {each: {CACHE: out[CACHE]} for each, out in zip(caches, outs, strict=True)}
            assert_matches(*(out.logits[mask[:, start:stop].bool()] for out in outs))
            assert runs == [len(whole.model.layers)]
        assert int(outs[0][CACHE].get_seq_length()) == 151


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_a_decode_step_runs_all_layers_in_one_call_unless_somebody_looks_between_them(tp, fc1):
    whole, model = pair("qwen3", tp, fc1, num_hidden_layers=4)
    model(IDS, output_hidden_states=True)  # which puts transformers' own hooks on the layers
    caches = {each: {CACHE: each(IDS, use_cache=True)[CACHE]} for each in (model, whole)}

    def step(**options):
        with native_runs() as runs:
            got, expected = (each(IDS[:, :1], **cache, **options) for each, cache in caches.items())
        assert_matches(got.logits, expected.logits)
        for ours, theirs in zip(got.hidden_states or (), expected.hidden_states or (), strict=True):
            assert_matches(ours, theirs)
        return runs

    assert step() == [4]
    assert step(output_hidden_states=True) == [1, 1, 1, 1]
    for each in caches:
        each.model.layers[2].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert step() == [2, 1, 1]
    for each in caches:
        each.config.num_hidden_layers = 1
    assert step() == [1]


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_in_16_bits_it_is_as_near_to_float32_as_transformers(tp, family, dtype):
    rounded = tiny(family, scale=0.1).to(dtype)
    exact, model = trial(copy.deepcopy(rounded).float()), flashcomm.parallelize(copy.deepcopy(rounded))
    assert (trial(model) - exact).norm() < 1.2 * (trial(rounded) - exact).norm()


@pytest.mark.on(shm(2))
def test_the_cache_grows_in_place_and_its_copies_stay_apart(tp):
    whole, model = pair("llama", tp, "off")
    ids = token_ids(2, 80)

    def step(cache, position, tokens=ids):
        logits = model(tokens[:, position : position + 1], **{CACHE: cache}).logits
        assert_matches(logits, whole(tokens[:, : position + 1]).logits[:, -1:])
        return cache.layers[0].keys.data_ptr()

    cache = model(ids[:, :5], use_cache=True)[CACHE]
    assert step(cache, 5) == step(cache, 6)
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]  # the same tensors
    other = torch.cat([ids[:, :7], token_ids(2, 2, seed=1)], 1)
    for position in (7, 8):
        assert step(cache, position) != step(twin, position, other)
    held, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.crop(-2)
    step(cache, 7, other)
    assert torch.equal(held, before)
    place = cache.layers[0].keys.data_ptr()
    cache.crop(-1)
    assert step(cache, 7) == place
    model(ids[:, 8:71], **{CACHE: cache})
    assert len({step(cache, position) for position in (71, 72, 73)}) == 1  # the room doubles
    coarse = copy.deepcopy(cache)
    for layer in coarse.layers:
        layer.keys, layer.values = layer.keys.bfloat16(), layer.values.bfloat16()
    assert_matches(model(ids[:, 74:75], **{CACHE: coarse}).logits, whole(ids[:, :75]).logits[:, -1:], tolerance=0.05)
    with pytest.raises(ValueError, match="cannot be continued"):
        model(ids[:1, :1], **{CACHE: cache})


@pytest.mark.versions
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["llama", "mistral", "olmo2"])
def test_editing_a_shallow_copy_of_a_cache_after_a_step_leaves_the_original(tp, family):
    whole, model = pair(family, tp, "off")
    cache = model(IDS[:, :4], use_cache=True)[CACHE]
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    model(IDS[:, 4:5], **{CACHE: twin})
    for layer in twin.layers:
        layer.values.zero_()
    assert_matches(model(IDS[:, 4:], **{CACHE: cache}).logits, whole(IDS).logits[:, 4:])


@pytest.mark.versions
@pytest.mark.on(shm(2))
def test_a_sliding_window_moves_along_its_buffer(tp):
    whole, model = pair("mistral", tp, "off")
    ids, buffers = token_ids(1, 80), []
    expected, cache = whole(ids).logits, model(ids[:, :9], use_cache=True)[CACHE]
    for position in range(9, 80):
        assert_matches(model(ids[:, position, None], **{CACHE: cache}).logits, expected[:, position, None])
        keys = cache.layers[0].keys
        assert keys.shape[2] == 3
        buffers.append(keys.data_ptr() - keys.storage_offset() * keys.element_size())
        del keys
    assert len(set(buffers)) == 1


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_drafts_that_are_taken_back(tp, family):
    whole, model = pair(family, tp, "off")
    ids, options = token_ids(1, 5).repeat(1, 3), {"max_new_tokens": 12, "prompt_lookup_num_tokens": 2}
    assert torch.equal(model.generate(ids, **options), whole.generate(ids, **options))


@pytest.mark.on(shm(2) + c10d(2))
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "olmo2"])
def test_a_hook_sees_all_tokens_whatever_fc1_would_have_done(tp, family):
    whole, model = pair(family, tp, "on")

    def steer(layer, inputs, output):
        output[..., -1, :] += 3

    for each in (whole, model):
        each.model.layers[0].register_forward_hook(steer)
    assert_matches(model(IDS).logits, whole(IDS).logits)
    assert "has a hook" in flashcomm.explain(model, IDS.shape).context.reason


@pytest.mark.on(shm(2))
def test_a_hook_on_one_ranks_router_takes_all_ranks_off_the_native_experts(tp):
    whole, model = pair("qwen3_moe", tp, "off")
    if tp.rank == 1:
        model.model.layers[1].mlp.gate.register_forward_hook(lambda *args: None)
    assert fast_layers(model) == 0
    assert_matches(model(IDS).logits, whole(IDS).logits)


@pytest.mark.on(shm(2))
def test_it_follows_weights_that_are_edited_replaced_or_cast(tp):
    whole, model = pair("llama", tp, "off")
    model(IDS)
    for each in (whole, model):
        first, second = each.model.layers
        first.input_layernorm.weight.detach().numpy()[::2] = 3
        first.mlp.down_proj.weight.data = 2 * first.mlp.down_proj.weight
        second.self_attn.o_proj.weight = torch.nn.Parameter(-second.self_attn.o_proj.weight, requires_grad=False)
    assert_matches(model(IDS).logits, whole(IDS).logits)
    assert_matches(model.half()(IDS).logits, whole.half()(IDS).logits, tolerance=0.02)
    assert fast_layers(model) == 2


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_a_steps_only_new_tensor_is_its_result(tp, family):
    _, model = pair(family, tp, "off")
    cache = {CACHE: model(IDS, use_cache=True)[CACHE]}
    model(IDS[:, :1], **cache)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(IDS[:, :1], **cache)
    events = profile.profiler.kineto_results.events()
    (run,) = (event for event in events if event.name() == "flashcomm::_decoder")
    within = [event for event in events if run.start_ns() <= event.start_ns() <= run.end_ns()]
    assert [event.nbytes() for event in within if event.nbytes() > 0] == [len(IDS) * model.config.hidden_size * 4]


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_a_layer_with_a_hook_steps_aside_even_on_one_rank_alone(tp, fc1):
    whole, model = pair("llama", tp, fc1)
    seen = []
    if tp.rank == 0:
        hook = model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *args: seen.append(args))
        assert routes(model) == ["fast route", "general route, not the fast one: its act_fn has a hook"]
    assert_matches(model(IDS).logits, whole(IDS).logits)
    if tp.rank == 0:
        assert len(seen) == 1
        hook.remove()
    model(IDS, output_hidden_states=True)  # which leaves hooks of transformers' own behind
    assert fast_layers(model) == 2


@pytest.mark.on(shm(2))
def test_it_follows_or_steps_aside_for_later_changes(tp):
    whole, model = pair("llama", tp)
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)):
        assert "has been patched" in routes(model)[0]
        assert_matches(model(IDS).logits, whole(IDS).logits)
    for module in (model.model.layers[1], model.model.layers[0].mlp, model.model.layers[0].mlp.down_proj):
        with mock.patch.object(type(module), "forward", None):
            assert "has been patched" in routes(model)[0]
    assert (fast_layers(model), fast_layers(model, an_unknown_option=1)) == (2, 0)
    with torch.autocast("cpu"):
        assert fast_layers(model) == 0
    for each in (whole, model):
        each.model.layers[0].self_attn.scaling = 2.0
        each.model.layers[0].input_layernorm.variance_epsilon = 0.5
        each.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    assert fast_layers(model) == 1
    assert_matches(model(IDS).logits, whole(IDS).logits)
    model.set_attn_implementation("eager")
    assert fast_layers(model) == 0


@pytest.mark.on(shm(2))
def test_a_new_multiplier_in_transformers_costs_speed_and_not_correctness(tp):
    forward = modeling_llama.LlamaMLP.forward
    with mock.patch.object(modeling_llama.LlamaMLP, "forward", lambda self, x: 1.01 * forward(self, x)):
        whole, model = pair("llama", tp)
        assert "probe found transformers' own forward to differ" in routes(model)[0]
        assert relative_error(trial(model), trial(whole)) < 2e-4
    whole, model = pair("llama", tp, hidden_act="gelu")
    assert fast_layers(model) == 2  # with a call back for each MLP
    assert relative_error(trial(model), trial(whole)) < 2e-4


@pytest.mark.on(shm(2))
def test_the_probe_leaves_the_random_state_alone_and_works_in_any_mode(tp):
    whole = tiny("llama")
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model = flashcomm.parallelize(whole, config=Config())
    assert torch.equal(torch.get_rng_state(), before)
    assert set(routes(model)) == {"fast route"}


@pytest.mark.versions
@pytest.mark.on(shm(2))
def test_eager_attention_takes_it_unless_its_weights_are_wanted(tp):
    whole, model = pair("qwen3", tp, attn_implementation="eager")
    assert (fast_layers(model), fast_layers(model, output_attentions=True)) == (2, 0)
    assert relative_error(trial(model), trial(whole)) < 2e-4


@pytest.mark.on(shm(2))
def test_a_mask_that_adds_a_bias_and_a_cap_that_bites(tp):
    whole, model = pair("gemma2", tp, "off", attn_logit_softcapping=0.3, query_pre_attn_scalar=1)
    for length in (3, 70):
        ids, bias = token_ids(2, length), torch.randn(2, 1, length, length, generator=torch.Generator().manual_seed(0))
        mask = bias.masked_fill(bias > 1, torch.finfo(bias.dtype).min)
        assert_matches(model(ids, attention_mask=mask).logits, whole(ids, attention_mask=mask).logits)


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_a_layer_that_is_compiled_by_itself_steps_aside(tp):
    whole, model = pair("llama", tp, "off")
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_matches(model(IDS, use_cache=False).logits, whole(IDS).logits)


@pytest.mark.on(shm(2))
def test_static_and_sliding_caches(tp):
    whole, model = pair("qwen2", tp, "off")
    caches = {each: transformers.StaticCache(config=model.config, max_cache_len=16) for each in (model, whole)}
    ids = token_ids(2, 9)
    for start, stop in [(0, 3), (3, 7), (7, 8), (8, 9)]:
        assert_matches(*(each(ids[:, start:stop], **{CACHE: cache}).logits for each, cache in caches.items()))

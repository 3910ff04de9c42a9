"""The fast route equals transformers' own forward, and steps aside wherever it might not."""

import collections
import copy
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import flashcomm
from flashcomm import Config
from flashcomm.hf.sample_run import relative_error, trial
from model_pairs import pair
from ranks import shm
from tiny_models import CACHE, CONFIGS, assert_matches, tiny, token_ids

IDS = token_ids(2, 6)


def ops_run_by(function):
    with torch.profiler.profile() as profile:
        function()
    return collections.Counter(event.name for event in profile.events() if event.cpu_parent is None)


def fast_layers(model, **inputs):
    return ops_run_by(lambda: model(IDS, **inputs))["flashcomm::_attention_output"]


def routes(model):
    return list(flashcomm.explain(model).layers.values())


@pytest.mark.versions
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", [*CONFIGS, "mistral"])
def test_every_layer_of_these_families_takes_it(tp, family):
    whole, model = pair(family, tp, "off")
    assert set(routes(model)) == {"fast route"}
    assert fast_layers(model) == sum(hasattr(layer, "self_attn") for layer in whole.model.layers)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_a_decode_step_runs_all_layers_in_one_call_unless_somebody_looks_between_them(tp, fc1):
    whole, model = pair("qwen3", tp, fc1, num_hidden_layers=4)
    caches = {each: {CACHE: each(IDS, use_cache=True)[CACHE]} for each in (model, whole)}

    def step(**options):
        outputs = []
        calls = ops_run_by(lambda: outputs.append(model(IDS[:, :1], **caches[model], **options)))
        expected = whole(IDS[:, :1], **caches[whole], **options)
        assert_matches(outputs[0].logits, expected.logits)
        for ours, theirs in zip(outputs[0].hidden_states or (), expected.hidden_states or (), strict=True):
            assert_matches(ours, theirs)
        return calls["flashcomm::_decoder_layers"], calls["flashcomm::_gated_mlp"]

    assert step()[1] == 4  # the caches move to longer buffers, one layer at a time
    assert step() == (1, 0)
    assert step(output_hidden_states=True) == (0, 4)
    assert step() == (1, 0)
    for each in caches:
        each.model.layers[2].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert step() == (1, 2)
    for each in caches:
        each.config.num_hidden_layers = 1
    assert step() == (0, 1)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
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
    cache.crop(-1)
    step(cache, 7)
    model(ids[:, 8:71], **{CACHE: cache})
    assert len({step(cache, position) for position in (71, 72, 73)}) == 2  # past the spare room
    coarse = copy.deepcopy(cache)
    for layer in coarse.layers:
        layer.keys, layer.values = layer.keys.bfloat16(), layer.values.bfloat16()
    assert_matches(model(ids[:, 74:75], **{CACHE: coarse}).logits, whole(ids[:, :75]).logits[:, -1:], tolerance=0.05)
    with pytest.raises(ValueError, match="cannot be continued"):
        model(ids[:1, :1], **{CACHE: cache})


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
    assert fast_layers(model) == 0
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
def test_eager_attention_stays_transformers_own(tp):
    whole, model = pair("qwen3", tp, attn_implementation="eager")
    calls = ops_run_by(lambda: model(IDS))
    assert (calls["flashcomm::_gated_mlp"], calls["flashcomm::_attention_output"]) == (2, 0)
    assert relative_error(trial(model), trial(whole)) < 2e-4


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

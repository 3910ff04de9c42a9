"""Parallelized models against the unsharded ones."""

import collections
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import flashcomm
from flashcomm import Config
from flashcomm._group import GroupInfo
from flashcomm.hf.split_model import shard_model
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.partition import Partition
from flashcomm.layers.reader import Reader
from model_pairs import count_collectives, pair
from ranks import c10d, shm, subgroups
from tiny_models import (
    CACHE,
    CONFIGS,
    ONLY_WITH_VISION,
    VOCAB,
    assert_matches,
    image_prompt,
    tiny,
    tiny_with_vision,
    token_ids,
)

each_family = pytest.mark.parametrize("family", list(CONFIGS))
fc1_on_and_off = pytest.mark.parametrize("fc1", ["on", "off"])


def on_the_general_route(model):
    """Where the profiler sees each collective. The fast route steps aside for an attention that it has not probed."""
    model.set_attn_implementation("eager")
    return model


@pytest.mark.versions
@pytest.mark.on(shm(2))
@each_family
def test_logits_over_batches_chunked_prefill_and_decode(tp, family):
    check_batches_chunks_and_steps(tp, family)


@pytest.mark.slow
@pytest.mark.on(shm(1, 3, 4, 8) + c10d(2) + subgroups("shm")[1:])
def test_other_groups(tp):
    """Eight ranks outnumber Qwen3's heads and Qwen3.5's. A group of another size takes two families in turn."""
    turn = {1: 0, 4: 1, 2: 2, 3: 0 if tp.members else 1}.get(tp.size)
    for family in ("qwen3", "qwen3_5_text") if turn is None else list(CONFIGS)[turn::3]:
        check_batches_chunks_and_steps(tp, family)


def check_batches_chunks_and_steps(tp, family):
    for fc1 in ("on", "off"):
        whole, model = pair(family, tp, fc1)
        ids, mask = token_ids(3, 14), torch.ones(3, 14, dtype=torch.long)
        mask[1, :2] = 0
        expected = whole(ids, attention_mask=mask).logits
        assert_matches(model(ids, mask).logits[:, 2:], expected[:, 2:])
        caches = {each: {CACHE: transformers.DynamicCache(config=model.config)} for each in (model, whole)}
        for start, stop in [(0, 5), (5, 12), (12, 13), (13, 14)]:
            inputs = {"input_ids": ids[:, start:stop], "attention_mask": mask[:, :stop], "use_cache": True}
            assert_matches(*(each(**inputs, **cache).logits[:, -1] for each, cache in caches.items()))
        assert_matches(model(ids[:1, :1]).logits, expected[:1, :1])


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(("family", "fc1"), [*((family, "on") for family in CONFIGS), ("llama", "off")])
def test_takes_and_returns_all_that_the_original_does(tp, family, fc1):
    check_inputs_and_outputs(tp, family, fc1)


@pytest.mark.on(shm(8))
def test_attentions_of_ranks_that_have_no_head(tp):
    check_inputs_and_outputs(tp, "qwen3", "on")


def check_inputs_and_outputs(tp, family, fc1):
    whole, model = pair(family, tp, fc1, attn_implementation="eager")
    ids = token_ids(1, 5)
    everything = {"labels": ids, "output_hidden_states": True, "output_attentions": True}
    for inputs in ({"input_ids": ids}, {"inputs_embeds": whole.get_input_embeddings()(ids)}):
        got, expected = model(**inputs, **everything), whole(**inputs, **everything)
        assert list(got) == list(expected)
        assert_matches(got.loss, expected.loss)
        for field in ("hidden_states", "attentions"):
            for ours, theirs in zip(got[field], expected[field], strict=True):
                assert_matches(ours, theirs)
    assert_matches(model(ids, logits_to_keep=2, return_dict=False)[0], whole(ids).logits[:, -2:])
    assert_matches(model.base_model(ids, return_dict=False)[0], whole.base_model(ids)[0])
    assert_matches(model.get_input_embeddings()(ids), whole.get_input_embeddings()(ids))
    chosen = model(ids, output_hidden_states=[1]).hidden_states
    assert [states is None for states in chosen][:3] == [True, False, True]
    assert_matches(chosen[1], expected.hidden_states[1])
    with pytest.raises(IndexError):
        model(torch.tensor([[3, VOCAB]]))
    with pytest.raises(ValueError, match="exactly one"):
        model()


@pytest.mark.on(shm(2))
def test_pad_rows_never_reach_attention_or_the_cache(tp):
    whole, model = pair("llama", tp)
    packed = {"input_ids": token_ids(1, 5), "position_ids": torch.tensor([[0, 1, 0, 1, 0]])}  # requests of 2, 2 and 1
    assert_matches(model(**packed, use_cache=False).logits, whole(**packed, use_cache=False).logits)
    keys = model(**packed, use_cache=True).cache.layers[0].keys
    assert keys.shape == (1, 2, 5, 8)


@pytest.mark.on(shm(3))
def test_hidden_states_stay_sharded_through_the_layers(tp):
    model, seen, power = on_the_general_route(pair("qwen3", tp)[1]), [], torch.Tensor.pow
    # Each norm squares its input. A hook or a patch on the norm itself would turn FC1 off.
    with mock.patch.object(torch.Tensor, "pow", lambda x, n: seen.append(x.shape) or power(x, n)):
        counts = count_collectives(lambda: model.model(token_ids(2, 5)))
    assert [shape for shape in seen if shape[-1] == 36] == [(4, 36)] * 4 + [(2, 5, 36)]
    # The ranks' vote on the schedule, and the last layer's output.
    assert counts == {"all_reduce": 1, "all_gather_mm": 4, "mm_reduce_scatter": 4, "all_gather": 2}


@pytest.mark.on(shm(2))
def test_explain_names_the_ops_that_run(tp):
    model = on_the_general_route(flashcomm.parallelize(tiny("llama"), config=Config(fc1_min_tokens=4, fusion="off")))
    for shape, gathers_outside_layers in [((1, 6), 2), ((6, 1), 0)]:  # a vote, and the last output
        explanation = flashcomm.explain(model, shape)
        planned = collections.Counter(route.op for route in explanation.routes.values())
        planned["all_gather"] += gathers_outside_layers
        assert planned == count_collectives(lambda shape=shape: model(token_ids(*shape)))
    assert "FC1 off for tokens of shape [6, 1]: auto never shards a decode step" in str(explanation)
    assert "2 x o_proj: mm_all_reduce on shm, unfused: fusion is off" in str(explanation)
    assert "2 x model.layers.*.self_attn: split by head (9 heads, 3 KV heads)" in str(explanation)


@pytest.mark.on(shm(3))
@each_family
def test_weights_are_really_sharded_and_survive_a_reload(tp, family):
    whole, model = pair(family, tp)

    def stored_bytes(module):
        return sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in module.parameters()}.values())

    assert stored_bytes(model) < 0.47 * stored_bytes(whole)
    assert len(model.lm_head.weight) == len(model.get_input_embeddings().weight) == (33, 34, 34)[tp.rank]
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == whole.config.tie_word_embeddings

    other, ids = flashcomm.parallelize(tiny(family, seed=1)), token_ids(1, 6)
    assert_matches(other(ids).logits, tiny(family, seed=1)(ids).logits)  # two models in one process
    other.load_state_dict(model.state_dict())
    assert_matches(copy.deepcopy(other)(ids).logits, whole(ids).logits)
    assert other.to(torch.bfloat16)(ids).logits.dtype == torch.bfloat16
    exact = whole(ids).logits
    assert (other(ids).logits - exact).norm() < 2 * (whole.bfloat16()(ids).logits - exact).norm()
    with pytest.raises(RuntimeError, match="only this rank's shards"):
        model.save_pretrained("never-written")


@pytest.mark.on(shm(4))
def test_a_device_mesh(tp):
    mesh, ids = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), token_ids(1, 5, seed=tp.rank // 2)
    assert_matches(flashcomm.parallelize(tiny("qwen2"), mesh["tp"])(ids).logits, tiny("qwen2")(ids).logits)
    with pytest.raises(ValueError, match="2 dimensions"):
        flashcomm.parallelize(tiny("qwen2"), mesh)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_other_heads(tp, kind):
    whole, model = pair("llama", tp, kind=getattr(transformers, kind))
    assert_matches(model(token_ids(2, 5))[0], whole(token_ids(2, 5))[0])


@pytest.mark.on(shm(2))
@fc1_on_and_off
def test_hooks_that_replace_a_blocks_input(tp, fc1):
    whole, model = pair("llama", tp, fc1)
    for layer in (whole.model.layers[0], model.model.layers[0]):
        for module in (layer, layer.mlp):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_matches(model(token_ids(1, 7)).logits, whole(token_ids(1, 7)).logits)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    ("family", "fc1"), [("qwen3_5_text", "off"), ("qwen3_5_moe_text", "on"), *((f, "on") for f in ONLY_WITH_VISION)]
)
def test_image_input(tp, family, fc1):
    whole = tiny_with_vision(family)
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1=fc1))
    assert_matches(model(**image_prompt()).logits, whole(**image_prompt()).logits)
    assert flashcomm.explain(model).blocks["model.visual"] == "whole: the plan does not split it"
    assert torch.equal(*(each.generate(**image_prompt(), max_new_tokens=4) for each in (model, whole)))


@pytest.mark.on(shm(2))
def test_a_gated_delta_layer_costs_one_gather_and_one_reduce_and_holds_a_share_of_the_state(tp):
    whole, model = pair("qwen3_5_text", tp)
    on_the_general_route(model)
    counts = count_collectives(lambda: model.model(token_ids(1, 5)))
    assert counts == {"all_reduce": 1, "all_gather_mm": 6, "mm_reduce_scatter": 6, "all_gather": 2}
    ours, theirs = (each(token_ids(1, 5), use_cache=True).cache for each in (model, whole))
    assert_matches(
        ours.get_recurrent_state(0, state_idx=0), theirs.get_recurrent_state(0, state_idx=0).chunk(2, 1)[tp.rank]
    )
    assert 2 * ours.get_conv_state(0, state_idx=0).numel() == theirs.get_conv_state(0, state_idx=0).numel()


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "gemma2", "gpt_oss", "phi3"])
def test_del_frees_the_weights_with_the_collector_off(tp, family):
    model = pair(family, tp)[1]
    model.generate(token_ids(1, 5), max_new_tokens=2)
    gc.disable()
    try:
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma2", "phi3"])
def test_a_model_keeps_its_class_and_can_be_pickled(tp, family):
    whole, model = pair(family, tp)
    assert type(model) is type(whole)
    assert isinstance(model.model, type(whole.model))
    ids, options = token_ids(1, 5), {"max_new_tokens": 4, "do_sample": True}
    torch.manual_seed(0)
    expected = whole.generate(ids, **options)
    torch.manual_seed(tp.rank)
    copied = pickle.loads(pickle.dumps(model))
    assert torch.equal(copied.generate(ids, **options), expected)
    assert flashcomm.explain(copied).layers == flashcomm.explain(model).layers


@pytest.mark.on(shm(2))
def test_a_projection_that_was_merged_still_answers_to_its_name(tp):
    whole, model = pair("llama", tp)
    ours, theirs = (each.model.layers[0].mlp.up_proj for each in (model, whole))
    x = torch.ones(2, 36)
    for _ in range(2):
        assert_matches(ours(x.mul_(2)), theirs(x).chunk(2, 1)[tp.rank])
    assert torch.equal(ours.bias, theirs.bias.chunk(2)[tp.rank])
    seen = []
    model.model.layers[0].mlp.gate_up_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    ours.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    assert_matches(model(token_ids(1, 6)).logits, whole(token_ids(1, 6)).logits)
    assert seen == [(1, 6, 36)] * 2


@pytest.mark.on(shm(3))
def test_large_logits_are_gathered_in_pieces(tp):
    whole, model = pair("llama", tp, "off", vocab_size=20_011)
    ids = token_ids(3, 71)
    assert count_collectives(lambda: assert_matches(model(ids).logits, whole(ids).logits))["all_gather"] == 32
    soft_prompt = nn.Parameter(whole.get_input_embeddings()(ids))
    assert_matches(model(inputs_embeds=soft_prompt).logits, whole(ids).logits)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@pytest.mark.on(shm(2))
def test_an_unsupported_model_is_refused_by_name_and_unchanged(tp):
    adapted, hooked = tiny("llama"), tiny("llama")
    attention = adapted.model.layers[1].self_attn
    torch.manual_seed(0)  # or the ranks would be told that their weights differ
    attention.o_proj = Lora(attention.o_proj)
    hooked.model.layers[1].mlp.down_proj.register_forward_hook(lambda module, inputs, output: output * 2)
    repeated, patched, normed = tiny("llama"), tiny("llama"), tiny("llama")
    repeated.model.layers[1] = repeated.model.layers[0]
    patched.model.forward = lambda **kwargs: None
    normed.model.embed_tokens.max_norm = 1.0
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(n_layer=1, hidden_size=8, n_head=2, vocab_size=9))
    refused = {
        r"model\.layers\.1\.self_attn\.o_proj is a .*Lora": adapted,
        r"model\.layers\.1\.mlp\.down_proj has a forward hook": hooked,
        r"BloomForCausalLM \(model type 'bloom'\).*plan=": bloom,
        "does not support Linear": nn.Linear(2, 2),
        "is torch.float64": tiny("llama").double(),
        "one block in several layers": repeated,
        "patched forward": patched,
        "has a max_norm": normed,
        "already quantised with gptq": tiny("llama", quantization_config={"quant_method": "gptq"}),
        "parallelized already": flashcomm.parallelize(tiny("llama")),
    }
    for message, model in refused.items():
        before = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
        with pytest.raises(ValueError, match=message):
            flashcomm.parallelize(model)
        assert [(name, id(p), p.requires_grad) for name, p in model.named_parameters()] == before


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (32, 32), (5, 1), (40, 8), (2, 2)])
def test_every_head_reads_its_own_kv_head(heads, kv_heads):
    for ranks in range(1, 17):
        shares = Partition(0, (1,) * ranks).heads(heads, kv_heads)
        assert [head for share in shares for head in share.heads] == list(range(heads))
        for share in shares:
            assert set(share.heads) <= set(share.padded) <= set(range(heads))
            for slot, head in enumerate(share.padded):
                assert share.kv_heads[slot // share.group_size] == head // (heads // kv_heads)
        delta_shares = Partition(0, (1,) * ranks).delta_heads(heads, kv_heads)
        assert [head for share in delta_shares for head in share.counted] == list(range(heads))
        for share in delta_shares:
            repeats = len(share.value_heads) // len(share.key_heads)
            assert [key for key in share.key_heads for _ in range(repeats)] == [
                head // (heads // kv_heads) for head in share.value_heads
            ]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "ep_size"), [(8, 1), (8, 8), (3, 1)])
def test_the_published_sizes_of_qwen3_5_35b_a3b(ranks, ep_size):
    heads = {
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    experts = {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    config = transformers.Qwen3_5MoeTextConfig(**heads, **experts, hidden_size=2048, head_dim=256, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.Qwen3_5MoeForCausalLM(config)
    whole = model.num_parameters()
    shard_model(model, Splitter(GroupInfo("none", ranks - 1, ranks, "cpu"), Config(ep_size=ep_size), Reader()))
    assert model.num_parameters() < 1.02 * whole / ranks
    if ranks == 8:
        delta, attention = model.model.layers[0].linear_attn, model.model.layers[3].self_attn
        assert delta.in_proj.weight.shape == (2 * 256 + 2 * 512 + 2 * 4, 2048)
        assert attention.qkv_proj.weight.shape == (2 * 2 * 256 + 2 * 256, 2048)

"""`Config(quantization="int4")` in the public layers, against float64 sums of the weights that they hold."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import flashcomm
from flashcomm import Config, _ops
from flashcomm.layers import ColumnParallelLinear, ParallelMoE, QKVParallelLinear, RowParallelLinear
from flashcomm.quantization import PACKED
from packed_models import assert_near, calm, is_packed
from ranks import c10d, shm, ucx
from reference import randn
from tiny_models import tiny, token_ids

INT4 = Config(quantization=" Int4 ")


def values_of(weight, features):
    return _ops.unpack_rows(weight, torch.arange(len(weight), dtype=torch.int32), features, torch.float32).double()


def linear_of(inputs, outputs, seed):
    linear = nn.Linear(inputs, outputs).requires_grad_(False)
    linear.weight.copy_(randn(outputs, inputs, seed=seed))
    linear.bias.copy_(randn(outputs, seed=seed + 1))
    return linear


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 70), st.integers(0, 100), st.integers(0, 70), st.sampled_from([1, 2]))
def test_any_shape_is_within_the_rounding_of_x(tokens, inputs, outputs, threads):
    x, bias, before = randn(tokens, inputs, seed=0), randn(outputs, seed=1), torch.get_num_threads()
    weight = PACKED.hold(randn(outputs, inputs, seed=2)).tensors["weight"]
    values = values_of(weight, inputs) if outputs else torch.empty(0, inputs).double()
    try:
        torch.set_num_threads(threads)
        got = _ops.local_mm(x, weight.t(), bias)
    finally:
        torch.set_num_threads(before)
    half_step = x.abs().max() / 254 if x.numel() else 0
    assert ((got - (x.double() @ values.T + bias)).abs() <= half_step * values.abs().sum(1) + 1e-5).all()


def test_it_is_closer_than_q4_0_in_little_more_memory():
    import gguf

    weight, kind = randn(512, 1024, seed=0), gguf.GGMLQuantizationType.Q4_0
    theirs, ours = gguf.quantize(weight.numpy(), kind), PACKED.hold(weight).tensors["weight"]
    assert (values_of(ours, 1024) - weight).norm() < 0.9 * (
        torch.from_numpy(gguf.dequantize(theirs, kind)) - weight
    ).norm()
    assert ours.nbytes < 1.07 * theirs.nbytes


@pytest.mark.on(shm(2))
def test_a_rank_with_no_features(tp):
    sizes, w, x = [64, 0], randn(16, 64, seed=0), randn(3, 64, seed=1)
    row = RowParallelLinear.from_sizes(64, 16, tp.group, shard_sizes=sizes, config=Config(quantization="int4"))
    row.load_weight("weight", w)
    assert_near(row(x[:, : sizes[tp.rank]]), x.double() @ w.double().T, 0.15)


@pytest.mark.on(shm(2, 3) + c10d(3) + ucx(2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_a_column_and_a_row_with_and_without_fc1(tp, dtype, fusion):
    config = Config(quantization="int4", fusion=fusion, fc1="on")
    first, second = linear_of(75, 200, 0).to(dtype), linear_of(200, 75, 2).to(dtype)
    column = ColumnParallelLinear.from_linear(first, tp.group, config=config)
    row = RowParallelLinear.from_linear(second, tp.group, config=config)
    assert column.weight.dtype is row.weight.dtype is torch.uint8
    x = randn(131, 75, seed=4).to(dtype)
    inner = x.double() @ values_of(column.weight, 75).T + column.bias
    expected = sum(tp.gather(inner @ values_of(row.weight, row.in_features).T)) + second.bias
    assert_near(row(column(x)), expected, 0.015)
    assert_near(expected, second.double()(first.double()(x.double())), 0.15)
    ctx = flashcomm.build_context(131, tp.group, config=config)
    got = flashcomm.gather_sequence(row(column(flashcomm.shard_sequence(x, ctx), ctx), ctx), ctx)
    assert_near(got, expected, 0.015)


@pytest.mark.on(shm(3))
def test_loading_by_parts_and_from_a_state_give_the_same_layer(tp):
    def empty():
        return QKVParallelLinear(70, 10, 6, 3, tp.group, bias=True, config=INT4)

    layer, parts = (
        empty(),
        {name: linear_of(70, size, seed) for seed, (name, size) in enumerate(zip("vkq", (30, 30, 60), strict=True))},
    )
    for name, linear in parts.items():
        layer.load_weight("weight", linear.weight, name)
        layer.load_weight("bias", linear.bias, name)
    own = [getattr(parts[name], key).chunk(3)[tp.rank] for key in ("weight", "bias") for name in "qkv"]
    built = ColumnParallelLinear(torch.cat(own[:3]), torch.cat(own[3:]), tp.group, config=INT4)
    assert torch.equal(layer.weight, built.weight)
    torch.save(layer.state_dict(), file := io.BytesIO())
    (restored := empty()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    x = randn(5, 70, seed=9)
    assert torch.equal(restored(x), built(x))


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("ep_size", [1, 3])
def test_experts(tp, ep_size):
    block = tiny("qwen3_5_moe_text", moe_intermediate_size=70, shared_expert_intermediate_size=50).model.layers[0].mlp
    config, x = Config(quantization="int4", ep_size=ep_size), randn(2, 9, 36, seed=0)
    layer = ParallelMoE.from_module(block, tp.group, config=config)
    assert_near(layer(x), block(x), 0.2)
    options = {"shared_intermediate_size": 50, "shared_gate": block.shared_expert_gate, "config": config}
    loaded = ParallelMoE.from_sizes(block.gate, 5, 36, 70, tp.group, **options)
    shared = [getattr(block.shared_expert, f"{part}_proj").weight for part in ("gate", "up", "down")]
    routed = [
        (*both.chunk(2), down) for both, down in zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
    ]
    for expert, weights in [*enumerate(routed), ("shared", shared)]:
        for part, weight in zip(("gate", "up", "down"), weights, strict=True):
            loaded.load_weight("weight", weight, (expert, part))
    assert torch.equal(loaded(x), layer(x))


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_moe_text", "gpt2"])
def test_a_model_on_both_routes(tp, family):
    whole, ids = calm(family, scale=0.05), token_ids(2, 7)
    for weight in (each for each in whole.parameters() if each.dim() > 1):  # values that any block can hold
        weight.copy_(0.04 * (2 * (weight > 0.04) - 1 * (weight < -0.01)))
    model = flashcomm.parallelize(copy.deepcopy(whole), tp.group, INT4)
    model.tie_weights()
    fast = model(ids).logits
    assert_near(fast, whole(ids).logits)
    assert (model.lm_head.weight.dtype is torch.uint8) == (family != "gpt2")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_near(model(ids).logits, fast, 0.01)


@pytest.mark.on(shm(2))
def test_a_model_is_packed_all_through_and_traces(tp):
    sizes = {"hidden_size": 288, "intermediate_size": 512, "attention_bias": False, "mlp_bias": False}
    model, ids = flashcomm.parallelize(tiny("llama", scale=0.05, **sizes), tp.group, INT4), token_ids(1, 5)
    assert is_packed(model)
    assert "fast route" in str(flashcomm.explain(model, (1, 5))).lower()
    assert_near(torch.compile(model, backend="aot_eager", fullgraph=True)(ids).logits, model(ids).logits, 0.01)


def test_a_cut_or_misused_weight_is_refused():
    weight = PACKED.hold(randn(32, 64, seed=0)).tensors["weight"]
    for cut in (weight[:16], weight[16:], weight[:, 4:], torch.zeros_like(weight)):
        with pytest.raises(ValueError, match="must be the whole of one that flashcomm has packed"):
            _ops.local_mm(torch.ones(1, 64), cut.t())
    with pytest.raises(ValueError, match=r"x is \[1, 63\], but the packed w takes 64"):
        _ops.local_mm(torch.ones(1, 63), weight.t())

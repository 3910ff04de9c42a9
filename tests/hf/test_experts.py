"""Mixtures of experts give one answer on unlike CPUs, and do not round a rank's part of it."""

import copy

import pytest
import torch

import flashcomm
from blocks import block_of, run
from flashcomm import Config, ParallelMoE
from flashcomm.hf.loading import load_unsharded
from quantized_models import DYNAMIC, FLOAT, write_modelslim
from ranks import c10d, shm
from reference import randn
from tiny_models import assert_matches, tiny, token_ids

FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "qwen2_moe", "llama4_text"]


def last_block(model):
    layer = model.model.layers[-1]
    return getattr(layer, "mlp", None) or layer.feed_forward


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


def first(out):
    return out[0] if isinstance(out, tuple) else out


@pytest.mark.on(shm(3))
def test_a_layer_follows_rank_0s_router(tp):
    block, x = block_of("qwen3_5_moe_text"), randn(2, 9, 36, seed=0)
    layer = ParallelMoE.from_module(copy.deepcopy(block))
    layer.gate.weight.mul_(-1 if tp.rank else 1)  # in place of another CPU's rounding
    assert_matches(layer(x), block(x))


@pytest.mark.on(shm(3))
@pytest.mark.parametrize(("family", "plan"), [*((each, None) for each in FAMILIES), ("mixtral", {"mlp": "replicate"})])
def test_a_block_follows_rank_0s_router(tp, family, plan):
    whole, x = tiny(family), randn(2, 9, 36, seed=0)
    block = last_block(flashcomm.parallelize(copy.deepcopy(whole), plan=plan))
    router_of(block).weight.mul_(-1 if tp.rank else 1)
    assert_matches(first(block(x)), first(last_block(whole)(x)))


def assert_is_native(model):
    assert set(flashcomm.explain(model).layers.values()) == {"fast route"}


@pytest.mark.on(shm(3) + c10d(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_the_native_decoder_follows_one_ranks_router_for_each_token(tp, fc1):
    wholes = [tiny("qwen3_moe"), tiny("qwen3_moe")]
    router_of(last_block(wholes[1])).weight.neg_()
    model = flashcomm.parallelize(tiny("qwen3_moe"), tp.group, Config(fc1=fc1))
    router_of(last_block(model)).weight.mul_(-1 if tp.rank else 1)
    assert_is_native(model)
    for ids in (token_ids(2, 7), token_ids(1, 1)):
        got, expected = model(ids).logits, torch.stack([whole(ids).logits for whole in wholes])
        errors = (got - expected).abs().amax(-1) / expected.abs().max()
        assert errors.amin(0).max() < 1e-4 < errors.amax(0).min()


def make_halves_cancel(block, size):
    """Makes the second half of each expert's inner features a copy of the first, with large opposite weights on top."""
    experts, generator = block.experts, torch.Generator().manual_seed(0)
    is_transposed = experts.down_proj.shape[2] == 36
    up = experts.gate_up_proj.transpose(1, 2) if is_transposed else experts.gate_up_proj
    downs = [experts.down_proj.transpose(1, 2) if is_transposed else experts.down_proj]
    by_turns = hasattr(experts, "gate_up_proj_bias")  # as gpt-oss has its gates and ups
    ups = [up, experts.gate_up_proj_bias[..., None]] if by_turns else list(up.chunk(2, 1))
    if shared := getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None):
        ups += [shared.gate_proj.weight, shared.up_proj.weight]
        downs.append(shared.down_proj.weight)
    for weight in ups:
        weight.chunk(2, -2)[1].copy_(weight.chunk(2, -2)[0])
    for weight in downs:
        low, high = weight.chunk(2, -1)
        large = size * torch.randn(low.shape, generator=generator)
        low[..., 1:], high[..., 1:] = large[..., 1:], -large[..., 1:]


INNER = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 12)
TYPES = pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 300), (torch.float16, 3000)], ids=["bf16", "fp16"])


@pytest.mark.on(shm(3) + c10d(2))
@TYPES
def test_a_layers_partial_results_may_cancel(tp, dtype, size):
    block, x = block_of("qwen3_5_moe_text", **INNER), randn(1, 9, 36, seed=0, dtype=dtype)
    make_halves_cancel(block, size)
    layer = ParallelMoE.from_module(block.to(dtype), tp.group)
    expected = copy.deepcopy(block).double()(x.double())
    for fc1 in ("on", "off"):
        assert_matches(run(layer, x, fc1, tp.group), expected, 2e-2)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", FAMILIES)
@TYPES
def test_a_blocks_partial_results_may_cancel(tp, family, dtype, size):
    whole, x = tiny(family, **INNER), randn(1, 9, 36, seed=0, dtype=dtype)
    make_halves_cancel(last_block(whole), size)
    model = flashcomm.parallelize(copy.deepcopy(whole.to(dtype)), config=Config(fc1="on"))
    got = first(last_block(model)(x))
    assert got.dtype == model(token_ids(2, 5)).logits.dtype == dtype
    assert_matches(got, first(last_block(whole).double()(x.double())), 2e-2)


@pytest.mark.on(shm(3) + c10d(2))
@TYPES
def test_the_native_decoders_partial_results_may_cancel(tp, dtype, size):
    whole, ids = tiny("qwen3_5_moe_text", num_hidden_layers=1, layer_types=["full_attention"], **INNER), token_ids(2, 5)
    last_block(whole).gate.top_k = len(last_block(whole).gate.weight)  # so that rounding chooses nothing
    make_halves_cancel(last_block(whole), size)
    expected = copy.deepcopy(whole.to(dtype)).double()(ids).logits
    for fc1 in ("on", "off"):
        model = flashcomm.parallelize(copy.deepcopy(whole), tp.group, Config(fc1=fc1))
        assert_is_native(model)
        assert_matches(model(ids).logits, expected, 5e-2)


@pytest.mark.on(shm(3))
def test_so_may_those_of_experts_that_run_one_by_one(tp, tmp_path):
    whole, x = tiny("qwen3_moe", **INNER), randn(1, 9, 36, seed=0, dtype=torch.bfloat16)
    make_halves_cancel(last_block(whole), 300)
    write_modelslim(folder := tmp_path / str(tp.rank), whole, {"down": FLOAT, "_proj": DYNAMIC})
    model, whole = flashcomm.from_pretrained(folder, dtype=x.dtype), load_unsharded(folder, x.dtype)
    assert "one by one" in flashcomm.explain(model).blocks["model.layers.1.mlp"]
    assert_matches(last_block(model)(x), last_block(whole)(x), 2e-2)

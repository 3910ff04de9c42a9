"""Layers and a model on the NPU."""

import copy

import pytest
import torch
import transformers

import flashcomm
from blocks import Block
from cann import take_calls
from flashcomm import Config, build_context
from npu_ranks import CHIP, ENTRIES, fused_among, npu
from ranks import World
from reference import randn
from tiny_models import CACHE, assert_matches, tiny, token_ids


def fused_ops():
    entries = {call["entry"].removesuffix("V2").replace("Quant", "") for call in fused_among(take_calls())}
    return {op for op, entry in ENTRIES.items() if entry in entries}


def expected_fused_ops(fc1):
    return {"all_gather_mm", "mm_reduce_scatter"} if fc1 == "on" else set() if CHIP == "A3" else {"mm_all_reduce"}


def run_block(fc1, compiled):
    block = Block(None, Config(fc1=fc1, fusion="on"), width=256, inner=576, dtype=torch.float16, device="npu")
    forward = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    take_calls()
    for shape in [(2, 19), (1, 3)]:
        x = randn(*shape, 256, seed=0, dtype=torch.float16)
        assert_matches(forward(x.npu()), block.expected(x), tolerance=3e-3)
        assert fused_ops() == expected_fused_ops(fc1)


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_eager_block(tp, fc1):
    run_block(fc1, compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_compiled_block_from_the_very_first_call(fc1):
    with World(2, "hccl") as world:
        world.run(run_block, fc1, compiled=True)


@pytest.mark.on(npu(2, 8))
def test_when_auto_enables_fc1(tp):
    assert [build_context(tokens).enabled for tokens in (8191, 8192)] == [False, True]
    assert build_context(8192, dp_size=4).enabled
    for options in [{"is_prefill": False}, {"cp_size": 2}]:
        assert not build_context(8192, **options).enabled
    for config in (Config(fc1="on"), Config(fc1_min_tokens=5)):
        assert build_context(5, config=config).local_tokens == 16


@pytest.mark.on(npu(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_qwen2_against_the_cpu(tp, fc1):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 64}
    whole = tiny("qwen2", scale=0.03, **sizes).half().float()
    model = flashcomm.parallelize(copy.deepcopy(whole).half(), config=Config(fc1=fc1, fusion="on")).to("npu")
    ids = token_ids(1, 6)
    expected, cached = whole(ids).logits, {CACHE: transformers.DynamicCache(config=model.config), "use_cache": True}
    take_calls()
    assert_matches(model(ids[:, :5].npu(), **cached).logits, expected[:, :5], tolerance=5e-3)
    assert_matches(model(ids[:, 5:].npu(), **cached).logits, expected[:, 5:], tolerance=5e-3)
    assert fused_ops() == expected_fused_ops(fc1)
    assert model.generate(ids.npu(), max_new_tokens=2).tolist() == whole.generate(ids, max_new_tokens=2).tolist()


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_w8a8_block_uses_torch_npus_int8_ops(tp, fc1, dtype):
    config = Config(fc1=fc1, fusion="on", quantization="w8a8_dynamic")
    block = Block(None, config, width=256, inner=576, dtype=dtype, device="npu")
    x = randn(2, 19, 256, seed=0, dtype=dtype)
    x[0, 3] = 0
    take_calls()
    assert_matches(block(x.npu()), block.expected(x), tolerance=0.01)
    calls = take_calls()
    if dtype == torch.float32:  # which none of them takes
        assert not any("Quant" in call["entry"] for call in calls)
        return
    fused = {"A2": 2 if fc1 == "on" else 1, "A3": 2 if fc1 == "on" else 0, "A5": 0}[CHIP]
    assert [call["x_type"] for call in fused_among(calls)] == ["int8"] * fused
    assert sum(call["entry"] == "aclnnQuantMatmulV5" for call in calls) == 2 - fused
    assert sum(call["entry"] == "aclnnDynamicQuantV2" for call in calls) == 2


@pytest.mark.slow
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("quantization", [None, "w8a8_dynamic"])
def test_moe_loaded_straight_to_the_npu(tp, quantization, tmp_path):
    whole, ids = tiny("qwen3_moe", scale=0.05).half().float(), token_ids(1, 5)
    whole.save_pretrained(tmp_path)  # rank 0 writes
    tp.gather("saved")
    config = Config(fc1="on", ep_size=2, quantization=quantization)
    model = flashcomm.from_pretrained(tmp_path, config=config, dtype=torch.float16)
    assert {tensor.device.type for tensor in [*model.parameters(), *model.buffers()]} == {"npu"}
    assert_matches(model(ids.npu()).logits, whole(ids).logits, tolerance=0.03 if quantization else 5e-3)

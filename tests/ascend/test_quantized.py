"""Quantised checkpoints on the NPU."""

import pytest
import torch

import flashcomm
from cann import take_calls
from flashcomm import Config
from npu_ranks import fused_among, npu
from quantized_models import (
    DYNAMIC,
    STATIC,
    assert_same_logits,
    float64_model,
    write_compressed,
    write_modelslim,
)
from tiny_models import tiny, token_ids

# Large enough for the fused ops on two ranks.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
WIDE |= {"head_dim": 64, "num_hidden_layers": 1, "scale": 0.05}
CASES = {
    "static": ("llama", WIDE, write_modelslim, {"down": DYNAMIC, "_proj": STATIC}, {"smoothed": True}),
    "moe": ("qwen3_moe", {}, write_modelslim, {"experts": DYNAMIC, "_proj": STATIC}, {}),
    "ct-asymmetric": ("qwen3_moe", {}, write_compressed, {"_proj": STATIC}, {"symmetric": False}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for case, (family, sizes, write, rules, options) in CASES.items():
        write(root / case, tiny(family, **sizes), rules, **options)
    return root


def run(tp, folder, ids, fc1, dtype):
    """Our logits, the float64 ones, and the calls to CANN."""
    family, sizes, *_ = CASES[folder.name]
    model = flashcomm.from_pretrained(folder, config=Config(fc1=fc1, fusion="on"), dtype=dtype)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"npu"}
    take_calls()
    got = model(ids.npu()).logits.cpu()
    return got, float64_model(folder, family, model, tp.size, **sizes)(ids).logits, take_calls()


@pytest.mark.on(npu(2))
@pytest.mark.parametrize(
    ("case", "fc1", "dtype"),
    [
        ("static", "on", torch.float16),
        ("static", "off", torch.bfloat16),
        ("moe", "on", torch.bfloat16),
        ("ct-asymmetric", "off", torch.float16),
    ],
    ids=str,
)
def test_16_bits_take_the_int8_ops(tp, case, fc1, dtype, saved):
    got, expected, calls = run(tp, saved / case, token_ids(3, 3), fc1, dtype)
    # Rounding to 16 bits sends some values to the next int8 step.
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() <= 0.04
    fused = [call["x_type"] for call in fused_among(calls)]
    assert set(fused) <= {"int8"}
    if case == "static":
        assert len(fused) == (4 if fc1 == "on" else 2)
    assert fc1 == "on" or any(call["entry"].startswith("aclnnQuantMatmul") for call in calls)


@pytest.mark.slow
@pytest.mark.on(npu(2, 4))
@pytest.mark.parametrize(("case", "fc1"), [("static", "off"), ("moe", "on"), ("ct-asymmetric", "on")])
def test_float32_equals_float64(tp, case, fc1, saved):
    assert_same_logits(*run(tp, saved / case, token_ids(5, 2), fc1, torch.float32)[:2])

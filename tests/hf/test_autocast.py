"""Under autocast to another type than its own, a parallelized model does what transformers does."""

import copy

import pytest
import torch

import flashcomm
from ranks import shm
from tiny_models import assert_matches, tiny, token_ids


def float16_model():
    return tiny("llama").half()


def moe_with_float32_norms():
    model = tiny("qwen3_moe", num_experts_per_tok=5).bfloat16()  # all experts, so that no rounding changes the choice
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()
    return model


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("make", [float16_model, moe_with_float32_norms])
def test_bfloat16_autocast(tp, make):
    whole, ids = make(), token_ids(2, 5)
    model = flashcomm.parallelize(copy.deepcopy(whole), tp.group)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(model(ids).logits, whole(ids).logits, tolerance=5e-2)

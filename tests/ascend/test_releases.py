"""Each chip, on each CANN release in which its kernels differ, gives what a checkpoint's files mean."""

import os
from typing import NamedTuple

import pytest
import torch

import flashcomm
from cann import take_calls
from quantized_models import DYNAMIC, FLOAT, STATIC, float64_model, write_modelslim
from ranks import World
from tiny_models import tiny, token_ids

A2, A5 = "Ascend910B3", "Ascend950PR_9599"
GEMMA, TO_DYNAMIC, TO_STATIC = "aclnnGemmaRmsNorm", "aclnnAddRmsNormDynamicQuantV2", "aclnnAddRmsNormQuantV2"
# The dense models' norms have a bias. Qwen3.5's add one to their weight.
MODELS = {
    TO_DYNAMIC: ("llama", DYNAMIC, torch.bfloat16),
    TO_STATIC: ("llama", STATIC, torch.bfloat16),
    GEMMA: ("qwen3_5_text", FLOAT, torch.float16),
}


class Machine(NamedTuple):
    soc: str
    release: str

    def __call__(self, rank):
        os.environ.update(STAND_IN_SOC=self.soc, STAND_IN_CANN=self.release)


# The kernels that the vendor's sources give each.
SERVED = {
    Machine(A2, "8.5.0"): {GEMMA, TO_DYNAMIC, TO_STATIC},
    Machine(A5, "9.0.1"): set(),
    Machine(A5, "9.1.0"): {TO_DYNAMIC},
    Machine(A5, "9.2.0"): {GEMMA, TO_DYNAMIC, TO_STATIC},
}


@pytest.fixture(scope="module", params=SERVED, ids=lambda machine: "-".join(machine))
def machine(request):
    with World(1, "hccl", before_init=request.param) as world:
        yield world, SERVED[request.param]


def error_and_entries(folder, family, kind, dtype):
    ids = token_ids(7, 4)
    write_modelslim(folder, tiny(family, scale=0.05), {"_proj": kind}, smoothed=family == "llama")
    model = flashcomm.from_pretrained(folder, dtype=dtype, device="npu")
    take_calls()
    got, expected = model(ids.npu()).logits.cpu(), float64_model(folder, family, scale=0.05)(ids).logits
    return float((got - expected).norm() / expected.norm()), {call["entry"] for call in take_calls()}


@pytest.mark.parametrize("kernel", MODELS)
def test_a_kernel_is_called_only_where_it_is_right(machine, kernel, tmp_path):
    world, served = machine
    ((error, entries),) = world.run(error_and_entries, tmp_path, *MODELS[kernel])
    assert error <= 0.04
    assert (kernel in entries) == (kernel in served)

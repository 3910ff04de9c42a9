"""A rank's peak memory in a forward pass, against the unsharded model's."""

from pathlib import Path

import pytest
import torch

import flashcomm
from callers import status_bytes
from ranks import World
from tiny_models import tiny, token_ids

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 512, "mlp_only_layers": []}


def peak_of_a_pass(split, family, shape, sizes, inputs):
    """How far resident memory rises."""
    model = tiny(family, num_hidden_layers=1, **sizes)
    model = flashcomm.parallelize(model) if split else model
    with torch.no_grad():
        model(token_ids(1, 8))
        Path("/proc/self/clear_refs").write_text("5")
        before = status_bytes("VmRSS")
        model(token_ids(*shape), **inputs)
    return status_bytes("VmHWM") - before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "limit"),
    [
        (("qwen3", (1, 1024), {"vocab_size": 151_936}, {}), 1.2),
        (("qwen3_moe", (20, 512), {"hidden_size": 256, **HEADS, **EXPERTS}, {"logits_to_keep": 1}), 1.0),
    ],
    ids=["whole logits", "a long MoE prefill"],
)
def test_peak(case, limit):
    with World(1) as alone, World(2) as pair:
        whole, ours = alone.run(peak_of_a_pass, False, *case)[0], max(pair.run(peak_of_a_pass, True, *case))
    print(f"{ours >> 20} MiB on a rank, and {whole >> 20} MiB unsharded")
    assert ours < limit * whole

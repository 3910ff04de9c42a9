"""The whole tensors from which layers take their shares: compared between the ranks, or read from a file in part."""

import math

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import flashcomm
from blocks import block_of
from flashcomm import ColumnParallelLinear, Config, ParallelMoE, RowParallelLinear
from ranks import c10d, shm
from reference import randn
from tiny_models import assert_matches


@pytest.mark.on(shm(3) + c10d(2))
@pytest.mark.parametrize("quantization", [None, "w8a8_dynamic"])
def test_a_layer_cut_from_different_weights_refuses_to_run_until_it_is_loaded(tp, quantization):
    torch.manual_seed(0)
    common, own, x, last = nn.Linear(12, 7), nn.Linear(12, 7), randn(4, 12, seed=0), tp.size - 1
    own.weight.data[0, 0] += tp.rank == last  # which lies in rank 0's share
    config = Config(quantization=quantization)
    column = ColumnParallelLinear.from_linear(own, tp.group, gather_output=True, config=config)
    row = RowParallelLinear.from_linear(own, tp.group, config=config)
    for layer, given in [(column, x), (row, x.chunk(tp.size, 1)[tp.rank])]:
        with pytest.raises(RuntimeError, match=f"differ between the ranks: weight is .* on rank 0, but .* rank {last}"):
            layer(given)
        for name, tensor in common.named_parameters():
            layer.load_weight(name, tensor)
        assert_matches(layer(given), common(x), 2e-2 if quantization else 1e-6)


@pytest.mark.on(shm(3))
def test_so_do_experts(tp):
    common, own, x = block_of("qwen3_moe"), block_of("qwen3_moe"), randn(1, 9, 36, seed=0)
    own.experts.down_proj[4] += tp.rank == 1
    layer = ParallelMoE.from_module(own)
    with pytest.raises(RuntimeError, match=r"experts\.down_proj is .* on rank 0, but .* on rank 1"):
        layer(x)
    layer.load_state_dict(ParallelMoE.from_module(common).state_dict())
    assert_close(layer(x), common(x))


class Counted:
    """safetensors' lazy tensor, with a count of the values that are read from it."""

    def __init__(self, lazy):
        self.lazy, self.get_shape, self.values = lazy, lazy.get_shape, 0

    def __getitem__(self, box):
        self.values += (piece := self.lazy[box]).numel()
        return piece


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("stored", ["float", "quantised on loading", "int8"])
def test_load_weight_reads_only_the_share_of_a_lazy_tensor(tp, tmp_path, stored):
    tensors = {"weight": randn(28, 11, seed=0), "bias": randn(28, seed=1)}
    if stored == "int8":
        tensors |= {"weight": (30 * tensors["weight"]).char(), "weight_scale": randn(28, 1, seed=2).abs()}
    save_file(tensors, file := tmp_path / f"{tp.rank}.safetensors")
    options = {"bias": True, "config": Config(quantization=None if stored == "float" else "w8a8_dynamic")}
    for build in (
        lambda: RowParallelLinear.from_sizes(11, 28, shard_sizes=[4, 0, 7], **options),
        lambda: flashcomm.QKVParallelLinear(11, 2, 10, 2, **options),
    ):
        lazy, eager = build(), build()
        with safe_open(file, "pt") as opened:
            slices = {name: Counted(opened.get_slice(name)) for name in tensors}
            for name, tensor in tensors.items():
                lazy.load_weight(name, slices[name])
                eager.load_weight(name, tensor)
            lazy.load_weight("bias", opened.get_slice("bias"))
        assert_close(lazy.state_dict(), eager.state_dict(), rtol=0, atol=0)
        assert slices["weight"].values <= math.prod(lazy.weight.shape) + 4  # and a value of each part, for its type
    with pytest.raises(TypeError, match="takes a tensor or safetensors' get_slice, not list"):
        lazy.load_weight("bias", [0.0] * 28)

"""`RowParallelLinear.forward_with_norm` against float64."""

import pytest
import torch
from torch import nn

from blocks import Collectives
from flashcomm import Config, RowParallelLinear, build_context, gather_sequence, shard_sequence
from ranks import c10d, shm
from reference import randn
from tiny_models import assert_matches

EPS = 0.01


def operands(tp, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    linear, sizes = nn.Linear(50, 23, dtype=dtype).requires_grad_(False), [7, 0, 43] if tp.size == 3 else [7, 43]
    layer = RowParallelLinear.from_linear(linear, tp.group, shard_sizes=sizes, config=Config(**settings))
    x, residual, weight = (randn(*shape, seed=shape[-1], dtype=dtype) for shape in [(2, 5, 50), (2, 5, 23), (23,)])
    stream = linear.double()(x.double()) + residual.double()
    expected = nn.functional.rms_norm(stream, (23,), weight.double(), EPS), stream
    return layer, x.split(sizes, -1)[tp.rank], residual, weight, expected


@pytest.mark.on(shm(3) + c10d(2))
@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [(torch.float32, None, 1e-5), (torch.bfloat16, None, 2e-2), (torch.float32, "w8a8_dynamic", 2e-2)],
)
def test_it_is_one_op_and_under_fc1_each_rank_norms_its_rows(tp, dtype, quantization, tolerance):
    layer, x, residual, weight, expected = operands(tp, dtype, quantization=quantization)
    for fc1, calls in [("off", ["mm_all_reduce_norm"]), ("on", ["mm_reduce_scatter", "add_rms_norm"])]:
        ctx = build_context(x.shape[:-1], tp.group, config=Config(fc1=fc1))
        with Collectives() as recorded:
            results = layer.forward_with_norm(x, shard_sequence(residual, ctx), weight, ctx, eps=EPS)
        assert [name for name, _ in recorded.calls] == calls
        for got, right in zip(results, expected, strict=True):
            assert_matches(gather_sequence(got, ctx), right, tolerance)


@pytest.mark.on(shm(2))
def test_it_compiles_obeys_a_hook_and_names_mistakes(tp):
    layer, x, residual, weight, (normed, stream) = operands(tp)
    compiled = torch.compile(layer.forward_with_norm, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x, residual, weight, eps=EPS)[0], normed)
    with pytest.raises(ValueError, match=r"residual is \[10, 23\], but must be \[2, 5, 23\]"):
        layer.forward_with_norm(x, residual.flatten(0, 1), weight, eps=EPS)
    with layer.register_forward_hook(lambda module, inputs, y: y + 1):
        assert_matches(layer.forward_with_norm(x, residual, weight, eps=EPS)[1], stream + 1)
    layer.reduce = False
    with pytest.raises(ValueError, match="has reduce=False"):
        layer.forward_with_norm(x, residual, weight, eps=EPS)

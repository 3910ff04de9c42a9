"""The ops of the vLLM plug-in, which choose FC1 by their token count, against float64."""

import itertools

import pytest
import torch

from ranks import c10d, shm
from reference import randn, rows_per_rank

pytestmark = pytest.mark.on(shm(3) + c10d(2))
K, N, MIN_TOKENS, EPS = 24, 40, 7, 1e-5
ROUTE = ("auto", "auto")
ops = torch.ops.flashcomm


def poisoned(whole, tp, align):
    """NaN in every row that this rank must not read."""
    tokens = whole.shape[-2]
    if tokens < MIN_TOKENS:
        return whole
    owner = torch.arange(tokens) // rows_per_rank(tokens, tp.size, align)
    return whole.masked_fill((owner != tp.rank)[:, None], float("nan"))


def assert_near(got, expected, dtype):
    assert got.dtype == dtype
    tolerance = 1e-5 if dtype == torch.float32 else 2**-6
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("source", ["product", "partial", "summed"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 0.0), (torch.bfloat16, 1.0)], ids=["plain", "offset"])
def test_sum_norm(tp, source, dtype, offset):
    for leading, align, gather in itertools.product([(0,), (1,), (6,), (7,), (1, 37)], [1, 16], [True, False]):
        xs = [randn(*leading, K, seed=rank, dtype=dtype) / 8 for rank in range(tp.size)]
        ws = [randn(N, K, seed=10 + rank, dtype=dtype) for rank in range(tp.size)]
        bias, weight = randn(N, seed=20, dtype=dtype), randn(N, seed=21, dtype=dtype) / 4
        residual = randn(*leading, N, seed=22, dtype=dtype)
        parts = [x.double() @ w.double().t() for x, w in zip(xs, ws, strict=True)]
        output = sum(parts) + bias.double()
        operands = {
            "product": (xs[tp.rank], ws[tp.rank], bias),
            "partial": ((parts[tp.rank] + bias * (tp.rank == 0)).to(dtype), None, None),
            "summed": (output.to(dtype), None, None),
        }[source]
        step = (tp.name, MIN_TOKENS, align)

        norm = (poisoned(residual, tp, align), weight, EPS, offset)
        normed, stream = ops._sum_norm(*operands, *norm, source == "summed", gather, *step, *ROUTE, "exact")

        total = residual.double() + output
        expected = torch.nn.functional.rms_norm(total, [N], weight.double() + offset, EPS)
        assert_near(ops._whole_rows(poisoned(stream, tp, align), *step), total, dtype)
        assert_near(normed if gather else ops._whole_rows(normed, *step), expected, dtype)


def test_whole_rows_mm(tp):
    for leading, align in itertools.product([(0,), (6,), (7,), (1, 37)], [1, 16]):
        x, w, bias = randn(*leading, K, seed=0), randn(N, K, seed=1 + tp.rank), randn(N, seed=10 + tp.rank)
        y = ops._whole_rows_mm(poisoned(x, tp, align), w, bias, tp.name, MIN_TOKENS, align, *ROUTE)
        assert_near(y, x.double() @ w.double().t() + bias, torch.float32)


def test_a_residual_of_another_shape_is_refused(tp):
    x, residual, weight = torch.ones(9, N), torch.ones(8, N), torch.ones(N)
    with pytest.raises(ValueError, match=r"residual is \[8, 40\] but must be \[9, 40\]"):
        ops._sum_norm(x, None, None, residual, weight, EPS, 0.0, False, True, tp.name, MIN_TOKENS, 1, *ROUTE, "exact")

"""Checks of sums whose partial results travel in int8."""

import math

import torch

from reference import randn, share_of

# 8 bits leave an error of about 0.55% of a block's RMS, at each of one or two steps, and bfloat16 its own.
LIMIT = 0.012


def errors_of(got, expected):
    """For each row, relative to its size."""
    return (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300)


def partials(tp, rows, cols, dtype):
    """Rows of very different sizes, with an outlier in each, as activations have."""
    sizes = 10 ** torch.linspace(-2, 1, rows)[:, None]
    xs = [randn(rows, cols, seed=rank) * sizes for rank in range(tp.size)]
    for x in xs:
        x[:, cols // 3] = 40 * sizes[:, 0]
    return [x.to(dtype) for x in xs]


def assert_same_bits_on_all_ranks(tp, got):
    assert len(set(tp.gather(got.contiguous().view(torch.uint8).numpy().tobytes()))) == 1


def check_sums(tp, rows, cols, dtype):
    xs = partials(tp, rows, cols, dtype)
    expected, x = sum(x.double() for x in xs), xs[tp.rank]
    got = tp.op("all_reduce", x, wire="int8")
    assert got.dtype == dtype
    assert errors_of(got, expected).max() < LIMIT
    assert_same_bits_on_all_ranks(tp, got)
    in_place = tp.move(x.clone())
    torch.ops.flashcomm.all_reduce_(in_place, tp.name, wire="int8")
    assert torch.equal(in_place.cpu(), got)
    share = tp.op("reduce_scatter", x, align=4, wire="int8")
    assert errors_of(share, share_of(expected, tp.rank, tp.size, 4)).max() < LIMIT
    return got


def check_matmul_ops(tp, dtype, fusion):
    xs = [randn(203, 40 + rank, seed=rank, dtype=dtype) for rank in range(tp.size)]
    ws = [(randn(331, 40 + rank, seed=9 + rank) / 8).to(dtype).t() for rank in range(tp.size)]
    bias, residual, weight = (randn(*shape, seed=7, dtype=dtype) for shape in [(331,), (203, 331), (331,)])
    expected = sum(x.double() @ w.double() for x, w in zip(xs, ws, strict=True)) + bias.double()
    x, w = xs[tp.rank], ws[tp.rank]
    keywords = {"bias": bias, "fusion": fusion, "wire": "int8", "shard_sizes": [len(w) for w in ws]}

    got = tp.op("mm_all_reduce", x, w, **keywords)
    assert 0.002 < errors_of(got, expected).max() < LIMIT
    assert_same_bits_on_all_ranks(tp, got)
    share = tp.op("mm_reduce_scatter", x, w, **keywords)
    assert errors_of(share, share_of(expected, tp.rank, tp.size)).max() < LIMIT
    moved = [tp.move(tensor) for tensor in (x, w, residual, weight)]
    _, summed = tp.call("mm_all_reduce_norm", moved, keywords | {"eps": 1e-6, "bias": tp.move(bias)})
    assert torch.equal(summed.cpu(), residual + got)


def check_special_values(tp, rows):
    xs = [randn(rows, 200, seed=rank) for rank in range(tp.size)]
    for x in xs:
        x[0] = x[1, 64:128] = 0
        x[2] *= 1e37 / tp.size
        x[3] *= 1e-30
    xs[0][4, 3], xs[1][4, 5], xs[-1][4, 199] = math.inf, math.nan, -math.inf
    xs[0][5, 70], xs[1][5, 70], xs[1][0, 130] = math.inf, -math.inf, math.inf
    expected, got = sum(x.double() for x in xs), tp.op("all_reduce", xs[tp.rank], wire="int8")
    for kind in (torch.isnan, torch.isposinf, torch.isneginf, lambda x: x == 0):
        assert torch.equal(kind(got)[:2], kind(expected)[:2])
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got), kind(expected))
    assert errors_of(got.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)).max() < LIMIT

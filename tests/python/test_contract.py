"""What the six ops promise, on every back end. Each test runs on all ranks of each place."""

import itertools

import pytest
import torch

import flashcomm
from reference import DTYPES, Product, poison_allocator, randn, rows_per_rank, share_of

FUSIONS = ["on", "off", "auto"]


def reducing_operands(place, tokens, ks, n, dtype):
    xs = [randn(tokens, k, seed=rank, dtype=dtype) for rank, k in enumerate(ks)]
    ws = [(randn(n, k, seed=50 + rank) / 8).to(dtype).t() for rank, k in enumerate(ks)]
    bias = randn(n, seed=99, dtype=dtype)
    return xs[place.rank], ws[place.rank], bias, Product(xs, ws, bias)


def check_reducing_ops(place, x, w, expected, align=1, **keywords):
    expected.check(place.op("mm_all_reduce", x, w, **keywords))
    got = place.op("mm_reduce_scatter", x, w, align=align, **keywords)
    expected.check(got, lambda whole: share_of(whole, place.rank, place.size, align))


def check_all_gather_mm(place, tokens, k, n, dtype, align=1, **keywords):
    x, w = randn(tokens, k, seed=1, dtype=dtype), (randn(n, k, seed=place.rank + 2) / 8).to(dtype).t()
    bias = randn(n, seed=0, dtype=dtype)
    mine = share_of(x, place.rank, place.size, align)
    mine[max(tokens - place.rank * len(mine), 0) :] = float("nan")  # pad rows are never read
    Product([x], [w], bias).check(place.op("all_gather_mm", mine, w, num_tokens=tokens, bias=bias, **keywords))


def test_the_expected_back_end_serves_the_group(place):
    flashcomm.warmup(place.group, device=place.device)
    x = place.move(torch.ones(1, 1))
    assert flashcomm.explain("all_reduce", x, group=place.group).routes["all_reduce"].backend == place.backend


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_ops_match_float64(place, dtype):
    cases = [(0, 1), (1, 1), (2, 16), (3, 1), (16, 16), (37, 4), (131, 1)]
    for (tokens, align), fusion in itertools.product(cases, ["on", "off"]):
        x, w, bias, expected = reducing_operands(place, tokens, [259] * place.size, 53, dtype)
        check_reducing_ops(place, x, w, expected, align, bias=bias, fusion=fusion)
        check_all_gather_mm(place, tokens, 259, 53, dtype, align, fusion=fusion)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_shards_may_be_uneven_or_empty(place, fusion):
    sizes = [(300, 0, 17, 256)[rank % 4] for rank in range(place.size)]
    for tokens in (5, 110):
        x, w, bias, expected = reducing_operands(place, tokens, sizes, 40, torch.bfloat16)
        # An NPU needs to be told of uneven shards; elsewhere it is optional.
        for listed in (sizes, None)[: 1 if place.device == "npu" else 2]:
            check_reducing_ops(place, x, w, expected, bias=bias, shard_sizes=listed, fusion=fusion)
            check_all_gather_mm(place, tokens, 264, sizes[place.rank], torch.float16, shard_sizes=listed, fusion=fusion)


@pytest.mark.parametrize("fusion", ["on", "off"])
def test_empty_dimensions(place, fusion):
    for k, n in [(0, 7), (256, 0)]:
        x, w, bias, expected = reducing_operands(place, 5, [k] * place.size, n, torch.float16)
        check_reducing_ops(place, x, w, expected, bias=bias, fusion=fusion)
        check_all_gather_mm(place, 5, k, n, torch.float16, fusion=fusion)


def layouts(matrix):
    """The same values under other strides."""
    rows, cols = matrix.shape
    spread = matrix.new_zeros(2 * rows + 1, 3 * cols + 1)[1::2, 1::3].copy_(matrix)
    window = matrix.new_zeros(rows, cols + 3)[:, 3:].copy_(matrix)
    tall = matrix.new_zeros(cols, rows + 3)[:, 3:].t().copy_(matrix)
    return [matrix.contiguous(), matrix.t().contiguous().t(), spread, window, tall]


@pytest.mark.parametrize("tokens", [6, 120])
def test_any_strides(place, tokens):
    x, w, bias, expected = reducing_operands(place, tokens, [256] * place.size, 24, torch.bfloat16)
    bias = bias.repeat_interleave(2)[::2]
    for other_x, other_w in zip(layouts(x), layouts(w)[1:] + layouts(w)[:1], strict=True):
        check_reducing_ops(place, other_x, other_w, expected, bias=bias, fusion="on")
        whole = torch.cat([randn(tokens, 256, seed=rank, dtype=x.dtype) for rank in range(place.size)])
        assert torch.equal(place.op("all_gather", other_x, num_tokens=len(whole)), whole)
        Product([whole], [w]).check(place.op("all_gather_mm", other_x, other_w, num_tokens=len(whole), fusion="on"))
        assert torch.equal(place.op("all_reduce", other_x), place.op("all_reduce", x))
    repeated = torch.ones(1, 1).expand(tokens, 9)
    assert (place.op("all_reduce", repeated) == place.size).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_sums(place, dtype):
    for tokens, cols, align in [(0, 4, 1), (1, 1, 1), (3, 33, 1), (7, 0, 2), (17, 96, 16), (301, 257, 1)]:
        parts = [(randn(tokens, cols, seed=rank) * 4).round().to(dtype) for rank in range(place.size)]
        total = sum(part.double() for part in parts).to(dtype)  # small whole numbers, so exact in any order
        assert torch.equal(place.op("all_reduce", parts[place.rank]), total)
        got = place.op("reduce_scatter", parts[place.rank], align=align)
        assert torch.equal(got, share_of(total, place.rank, place.size, align))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64, torch.bool], ids=str)
def test_all_gather_moves_any_dtype_and_shape(place, dtype):
    for tokens, trailing in [(0, (3,)), (1, ()), (5, (2, 3)), (19, (7,)), (4, (0,))]:
        whole = (randn(tokens, *trailing, seed=3) * 3).to(dtype)
        got = place.op("all_gather", share_of(whole, place.rank, place.size, 2), num_tokens=tokens)
        assert got.dtype == dtype
        assert torch.equal(got, whole)


def int8_matrix(rows, cols, seed):
    """Values that reach both ends of int8, a scale for each row, and what they stand for."""
    values = (randn(rows, cols, seed=seed) * 60).clamp(-128, 127).to(torch.int8)
    scales = (randn(rows, seed=seed + 1000).abs() + 0.5) / 100
    return values, scales, values.double() * scales.double()[:, None]


@pytest.mark.parametrize("out_dtype", [None, torch.float16, torch.float32], ids=str)
def test_int8_with_scales_that_differ_between_ranks(place, out_dtype):
    bias = randn(21, seed=0, dtype=out_dtype or torch.bfloat16)
    for (tokens, k), fusion in itertools.product([(0, 256), (1, 256), (37, 259), (5, 0), (3, 40)], ["on", "off"]):
        xs = [int8_matrix(tokens, k, seed=rank) for rank in range(place.size)]
        ws = [int8_matrix(21, k, seed=50 + rank) for rank in range(place.size)]
        (x, x_scale, _), (w, w_scale, real_w) = xs[place.rank], ws[place.rank]
        w = w.t() if tokens != 3 else w.t().contiguous()
        options = {"bias": bias, "w_scale": w_scale, "out_dtype": out_dtype, "fusion": fusion}
        expected = Product([x[2] for x in xs], [w[2].t() for w in ws], bias, bias.dtype)
        check_reducing_ops(place, x, w, expected, align=2, x_scale=x_scale, **options)

        mine, scales = (share_of(whole, place.rank, place.size, 2) for whole in xs[0][:2])
        got = place.op("all_gather_mm", mine, w, num_tokens=tokens, x_scale=scales, **options)
        Product([xs[0][2]], [real_w.t()], bias, bias.dtype).check(got)


def test_every_rank_gets_the_same_bits(place):
    x, w, bias, _ = reducing_operands(place, 70, [256] * place.size, 300, torch.bfloat16)
    results = place.gather(place.op("mm_all_reduce", x, w, bias=bias, fusion="on").tolist())
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_bias_is_added_once_to_every_real_row(place, fusion):
    x, w, bias = torch.zeros(5, 256).half(), torch.ones(256, 3).half(), torch.ones(3).half()
    assert (place.op("mm_all_reduce", x, w, bias=bias, fusion=fusion) == 1).all()
    poison_allocator(3 * rows_per_rank(5, place.size, 2), 15)
    got = place.op("mm_reduce_scatter", x, w, bias=bias, align=2, fusion=fusion)
    assert torch.equal(got, share_of(torch.ones(5, 3).half(), place.rank, place.size, 2))


def test_a_sum_is_not_a_mean(place):
    assert (place.op("all_reduce", torch.ones(2, 3)) == place.size).all()
    assert (place.op("reduce_scatter", torch.ones(place.size, 3)) == place.size).all()


def test_inputs_are_kept_and_outputs_are_new(place):
    x, w = (place.move(randn(8, 256, seed=0).half()), place.move(randn(256, 8, seed=1).half()))
    kept_x, kept_w = x.cpu().clone(), w.cpu().clone()
    calls = [
        ("all_reduce", [x], {}),
        ("reduce_scatter", [x], {}),
        ("all_gather", [x], {"num_tokens": 8}),
        ("mm_all_reduce", [x, w], {"fusion": "on"}),
        ("mm_reduce_scatter", [x, w], {"fusion": "on"}),
        ("all_gather_mm", [x, w], {"num_tokens": 8, "fusion": "on"}),
    ]
    results = [(out := place.call(*call), out.cpu().clone()) for call in calls]
    for _ in range(3):
        place.op("all_reduce", torch.full((64, 256), 7.0))  # overwrites any buffer that a result could share
    for out, kept in results:
        assert torch.equal(out.cpu(), kept)
        out.zero_()
    assert torch.equal(x.cpu(), kept_x)
    assert torch.equal(w.cpu(), kept_w)


def test_inference_mode(place):
    with torch.inference_mode():
        x, w, bias, expected = reducing_operands(place, 9, [256] * place.size, 20, torch.float16)
        check_reducing_ops(place, x, w, expected, bias=bias, fusion="on")
        check_all_gather_mm(place, 9, 256, 20, torch.float16, fusion="on")


def test_a_refused_call_leaves_the_group_working(place):
    with pytest.raises(ValueError, match=r"x is \[8, 96\] but w is \[128, 96\].*weight.t\(\)"):
        place.op("mm_reduce_scatter", torch.ones(8, 96), torch.ones(128, 96))
    assert (place.op("all_reduce", torch.ones(1, 1)) == place.size).all()

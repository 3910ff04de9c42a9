"""What the six ops promise, on every back end. Each test runs on all ranks of each group."""

import itertools

import pytest
import torch

import flashcomm
from reference import DTYPES, Product, poison_allocator, randn, rows_per_rank, share_of

FUSIONS = ["on", "off", "auto"]


def reducing_operands(tp, tokens, ks, n, dtype):
    xs = [randn(tokens, k, seed=rank, dtype=dtype) for rank, k in enumerate(ks)]
    ws = [(randn(n, k, seed=50 + rank) / 8).to(dtype).t() for rank, k in enumerate(ks)]
    bias = randn(n, seed=99, dtype=dtype)
    return xs[tp.rank], ws[tp.rank], bias, Product(xs, ws, bias)


def check_reducing_ops(tp, x, w, expected, align=1, **keywords):
    expected.check(tp.op("mm_all_reduce", x, w, **keywords))
    got = tp.op("mm_reduce_scatter", x, w, align=align, **keywords)
    expected.check(got, lambda whole: share_of(whole, tp.rank, tp.size, align))


def check_all_gather_mm(tp, tokens, k, n, dtype, align=1, **keywords):
    x, w = randn(tokens, k, seed=1, dtype=dtype), (randn(n, k, seed=tp.rank + 2) / 8).to(dtype).t()
    bias = randn(n, seed=0, dtype=dtype)
    mine = share_of(x, tp.rank, tp.size, align)
    mine[max(tokens - tp.rank * len(mine), 0) :] = float("nan")  # pad rows are never read
    Product([x], [w], bias).check(tp.op("all_gather_mm", mine, w, num_tokens=tokens, bias=bias, **keywords))


def test_the_expected_back_end_serves_the_group(tp):
    flashcomm.warmup(tp.group, device=tp.device)
    x = tp.move(torch.ones(1, 1))
    assert flashcomm.explain("all_reduce", x, group=tp.group).routes["all_reduce"].backend == tp.backend


@pytest.mark.each_chip
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_ops_match_float64(tp, dtype):
    cases = [(0, 1), (1, 1), (2, 16), (3, 1), (16, 16), (37, 4), (131, 1)]
    for (tokens, align), fusion in itertools.product(cases, ["on", "off"]):
        x, w, bias, expected = reducing_operands(tp, tokens, [259] * tp.size, 53, dtype)
        check_reducing_ops(tp, x, w, expected, align, bias=bias, fusion=fusion)
        check_all_gather_mm(tp, tokens, 259, 53, dtype, align, fusion=fusion)


@pytest.mark.each_chip
@pytest.mark.parametrize("fusion", FUSIONS)
def test_shards_may_be_uneven_or_empty(tp, fusion):
    sizes = [(300, 0, 17, 256)[rank % 4] for rank in range(tp.size)]
    for tokens in (5, 110):
        x, w, bias, expected = reducing_operands(tp, tokens, sizes, 40, torch.bfloat16)
        # An NPU needs to be told of uneven shards; elsewhere it is optional.
        for listed in (sizes, None)[: 1 if tp.device == "npu" else 2]:
            check_reducing_ops(tp, x, w, expected, bias=bias, shard_sizes=listed, fusion=fusion)
            check_all_gather_mm(tp, tokens, 264, sizes[tp.rank], torch.float16, shard_sizes=listed, fusion=fusion)


@pytest.mark.each_chip
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_empty_dimensions(tp, fusion):
    for k, n in [(0, 7), (256, 0)]:
        x, w, bias, expected = reducing_operands(tp, 5, [k] * tp.size, n, torch.float16)
        check_reducing_ops(tp, x, w, expected, bias=bias, fusion=fusion)
        check_all_gather_mm(tp, 5, k, n, torch.float16, fusion=fusion)


def layouts(matrix):
    """The same values under other strides."""
    rows, cols = matrix.shape
    spread = matrix.new_zeros(2 * rows + 1, 3 * cols + 1)[1::2, 1::3].copy_(matrix)
    window = matrix.new_zeros(rows, cols + 3)[:, 3:].copy_(matrix)
    tall = matrix.new_zeros(cols, rows + 3)[:, 3:].t().copy_(matrix)
    return [matrix.contiguous(), matrix.t().contiguous().t(), spread, window, tall]


@pytest.mark.each_chip
@pytest.mark.parametrize("tokens", [6, 120])
def test_any_strides(tp, tokens):
    x, w, bias, expected = reducing_operands(tp, tokens, [256] * tp.size, 24, torch.bfloat16)
    bias = bias.repeat_interleave(2)[::2]
    for other_x, other_w in zip(layouts(x), layouts(w)[1:] + layouts(w)[:1], strict=True):
        check_reducing_ops(tp, other_x, other_w, expected, bias=bias, fusion="on")
        whole = torch.cat([randn(tokens, 256, seed=rank, dtype=x.dtype) for rank in range(tp.size)])
        assert torch.equal(tp.op("all_gather", other_x, num_tokens=len(whole)), whole)
        Product([whole], [w]).check(tp.op("all_gather_mm", other_x, other_w, num_tokens=len(whole), fusion="on"))
        assert torch.equal(tp.op("all_reduce", other_x), tp.op("all_reduce", x))
    repeated = torch.ones(1, 1).expand(tokens, 9)
    assert (tp.op("all_reduce", repeated) == tp.size).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_sums(tp, dtype):
    for tokens, cols, align in [(0, 4, 1), (1, 1, 1), (3, 33, 1), (7, 0, 2), (17, 96, 16), (301, 257, 1)]:
        parts = [(randn(tokens, cols, seed=rank) * 4).round().to(dtype) for rank in range(tp.size)]
        total = sum(part.double() for part in parts).to(dtype)  # small whole numbers, so exact in any order
        assert torch.equal(tp.op("all_reduce", parts[tp.rank]), total)
        got = tp.op("reduce_scatter", parts[tp.rank], align=align)
        assert torch.equal(got, share_of(total, tp.rank, tp.size, align))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64, torch.bool], ids=str)
def test_all_gather_moves_any_dtype_and_shape(tp, dtype):
    for tokens, trailing in [(0, (3,)), (1, ()), (5, (2, 3)), (19, (7,)), (4, (0,))]:
        whole = (randn(tokens, *trailing, seed=3) * 3).to(dtype)
        got = tp.op("all_gather", share_of(whole, tp.rank, tp.size, 2), num_tokens=tokens)
        assert got.dtype == dtype
        assert torch.equal(got, whole)


def int8_matrix(rows, cols, seed):
    """Values that reach both ends of int8, a scale for each row, and what they stand for."""
    values = (randn(rows, cols, seed=seed) * 60).clamp(-128, 127).to(torch.int8)
    scales = (randn(rows, seed=seed + 1000).abs() + 0.5) / 100
    return values, scales, values.double() * scales.double()[:, None]


@pytest.mark.each_chip
@pytest.mark.parametrize("out_dtype", [None, torch.float16, torch.float32], ids=str)
def test_int8_with_scales_that_differ_between_ranks(tp, out_dtype):
    bias = randn(21, seed=0, dtype=out_dtype or torch.bfloat16)
    for (tokens, k), fusion in itertools.product([(0, 256), (1, 256), (37, 259), (5, 0), (3, 40)], ["on", "off"]):
        xs = [int8_matrix(tokens, k, seed=rank) for rank in range(tp.size)]
        ws = [int8_matrix(21, k, seed=50 + rank) for rank in range(tp.size)]
        (x, x_scale, _), (w, w_scale, real_w) = xs[tp.rank], ws[tp.rank]
        w = w.t() if tokens != 3 else w.t().contiguous()
        options = {"bias": bias, "w_scale": w_scale, "out_dtype": out_dtype, "fusion": fusion}
        expected = Product([x[2] for x in xs], [w[2].t() for w in ws], bias, bias.dtype)
        check_reducing_ops(tp, x, w, expected, align=2, x_scale=x_scale, **options)

        mine, scales = (share_of(whole, tp.rank, tp.size, 2) for whole in xs[0][:2])
        got = tp.op("all_gather_mm", mine, w, num_tokens=tokens, x_scale=scales, **options)
        Product([xs[0][2]], [real_w.t()], bias, bias.dtype).check(got)


@pytest.mark.parametrize(("tokens", "n", "align"), [(261, 200, 1), (515, 520, 16)])
def test_results_that_are_cut_into_chunks_of_rows(tp, tokens, n, align):
    x, w, bias, expected = reducing_operands(tp, tokens, [256] * tp.size, n, torch.float16)
    check_reducing_ops(tp, x, w, expected, align, bias=bias, fusion="on")
    check_reducing_ops(tp, x, w.contiguous(), expected, align, bias=bias, fusion="on")
    check_all_gather_mm(tp, tokens, n + 56, 37, torch.float16, align, fusion="on")

    xs = [int8_matrix(tokens, 256, seed=rank) for rank in range(tp.size)]
    ws = [int8_matrix(n, 256, seed=50 + rank) for rank in range(tp.size)]
    (x, x_scale, _), (w, w_scale, _) = xs[tp.rank], ws[tp.rank]
    expected = Product([x[2] for x in xs], [w[2].t() for w in ws], bias, bias.dtype)
    options = {"x_scale": x_scale, "w_scale": w_scale, "out_dtype": bias.dtype, "fusion": "on"}
    check_reducing_ops(tp, x, w.t(), expected, align, bias=bias, **options)


def test_every_rank_gets_the_same_bits(tp):
    x, w, bias, _ = reducing_operands(tp, 70, [256] * tp.size, 300, torch.bfloat16)
    results = tp.gather(tp.op("mm_all_reduce", x, w, bias=bias, fusion="on").tolist())
    assert all(result == results[0] for result in results)


@pytest.mark.each_chip
@pytest.mark.parametrize("fusion", FUSIONS)
def test_bias_is_added_once_to_every_real_row(tp, fusion):
    x, w, bias = torch.zeros(5, 256).half(), torch.ones(256, 3).half(), torch.ones(3).half()
    assert (tp.op("mm_all_reduce", x, w, bias=bias, fusion=fusion) == 1).all()
    poison_allocator(3 * rows_per_rank(5, tp.size, 2), 15)
    got = tp.op("mm_reduce_scatter", x, w, bias=bias, align=2, fusion=fusion)
    assert torch.equal(got, share_of(torch.ones(5, 3).half(), tp.rank, tp.size, 2))


def test_a_sum_is_not_a_mean(tp):
    assert (tp.op("all_reduce", torch.ones(2, 3)) == tp.size).all()
    assert (tp.op("reduce_scatter", torch.ones(tp.size, 3)) == tp.size).all()


def test_inputs_are_kept_and_outputs_are_new(tp):
    x, w = (tp.move(randn(8, 256, seed=0).half()), tp.move(randn(256, 8, seed=1).half()))
    kept_x, kept_w = x.cpu().clone(), w.cpu().clone()
    calls = [
        ("all_reduce", [x], {}),
        ("reduce_scatter", [x], {}),
        ("all_gather", [x], {"num_tokens": 8}),
        ("mm_all_reduce", [x, w], {"fusion": "on"}),
        ("mm_reduce_scatter", [x, w], {"fusion": "on"}),
        ("all_gather_mm", [x, w], {"num_tokens": 8, "fusion": "on"}),
    ]
    results = [(out := tp.call(*call), out.cpu().clone()) for call in calls]
    for _ in range(3):
        tp.op("all_reduce", torch.full((64, 256), 7.0))  # overwrites any buffer that a result could share
    for out, kept in results:
        assert torch.equal(out.cpu(), kept)
        out.zero_()
    assert torch.equal(x.cpu(), kept_x)
    assert torch.equal(w.cpu(), kept_w)


def test_inference_mode(tp):
    with torch.inference_mode():
        x, w, bias, expected = reducing_operands(tp, 9, [256] * tp.size, 20, torch.float16)
        check_reducing_ops(tp, x, w, expected, bias=bias, fusion="on")
        check_all_gather_mm(tp, 9, 256, 20, torch.float16, fusion="on")


def test_a_refused_call_leaves_the_group_working(tp):
    with pytest.raises(ValueError, match=r"x is \[8, 96\] but w is \[128, 96\].*weight.t\(\)"):
        tp.op("mm_reduce_scatter", torch.ones(8, 96), torch.ones(128, 96))
    assert (tp.op("all_reduce", torch.ones(1, 1)) == tp.size).all()

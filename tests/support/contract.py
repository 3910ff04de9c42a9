"""What the ops promise on every back end, as checks that any way of calling them can run."""

import itertools

import torch

from reference import Product, randn, share_of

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


def check_fused_ops_match_float64(tp, dtype):
    cases = [(0, 1), (1, 1), (2, 16), (3, 1), (16, 16), (37, 4), (131, 1)]
    for (tokens, align), fusion in itertools.product(cases, ["on", "off"]):
        x, w, bias, expected = reducing_operands(tp, tokens, [259] * tp.size, 53, dtype)
        check_reducing_ops(tp, x, w, expected, align, bias=bias, fusion=fusion)
        check_all_gather_mm(tp, tokens, 259, 53, dtype, align, fusion=fusion)


def check_shards_may_be_uneven_or_empty(tp, fusion):
    sizes = [(300, 0, 17, 256)[rank % 4] for rank in range(tp.size)]
    for tokens in (5, 110):
        x, w, bias, expected = reducing_operands(tp, tokens, sizes, 40, torch.bfloat16)
        # An NPU needs to be told of uneven shards; elsewhere it is optional.
        for listed in (sizes, None)[: 1 if tp.device == "npu" else 2]:
            check_reducing_ops(tp, x, w, expected, bias=bias, shard_sizes=listed, fusion=fusion)
            check_all_gather_mm(tp, tokens, 264, sizes[tp.rank], torch.float16, shard_sizes=listed, fusion=fusion)


def layouts(matrix):
    """The same values under other strides."""
    rows, cols = matrix.shape
    spread = matrix.new_zeros(2 * rows + 1, 3 * cols + 1)[1::2, 1::3].copy_(matrix)
    window = matrix.new_zeros(rows, cols + 3)[:, 3:].copy_(matrix)
    tall = matrix.new_zeros(cols, rows + 3)[:, 3:].t().copy_(matrix)
    return [matrix.contiguous(), matrix.t().contiguous().t(), spread, window, tall]


def check_plain_sums(tp, dtype):
    for tokens, cols, align in [(0, 4, 1), (1, 1, 1), (3, 33, 1), (7, 0, 2), (17, 96, 16), (301, 257, 1)]:
        parts = [(randn(tokens, cols, seed=rank) * 4).round().to(dtype) for rank in range(tp.size)]
        total = sum(part.double() for part in parts).to(dtype)  # small whole numbers, so exact in any order
        assert torch.equal(tp.op("all_reduce", parts[tp.rank]), total)
        got = tp.op("reduce_scatter", parts[tp.rank], align=align)
        assert torch.equal(got, share_of(total, tp.rank, tp.size, align))


def check_all_gather_moves_any_dtype_and_shape(tp, dtype):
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


def check_int8_with_scales_that_differ_between_ranks(tp, out_dtype):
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


def check_inputs_are_kept_and_outputs_are_new(tp):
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


def check_inference_mode(tp):
    with torch.inference_mode():
        x, w, bias, expected = reducing_operands(tp, 9, [256] * tp.size, 20, torch.float16)
        check_reducing_ops(tp, x, w, expected, bias=bias, fusion="on")
        check_all_gather_mm(tp, 9, 256, 20, torch.float16, fusion="on")

"""What the six ops promise, on every back end. Each test runs on all ranks of each group."""

import pytest
import torch

import flashcomm
from contract import (
    FUSIONS,
    check_all_gather_mm,
    check_all_gather_moves_any_dtype_and_shape,
    check_fused_ops_match_float64,
    check_inference_mode,
    check_inputs_are_kept_and_outputs_are_new,
    check_int8_with_scales_that_differ_between_ranks,
    check_plain_sums,
    check_reducing_ops,
    check_shards_may_be_uneven_or_empty,
    int8_matrix,
    layouts,
    reducing_operands,
)
from reference import DTYPES, Product, poison_allocator, randn, rows_per_rank, share_of


def test_the_expected_back_end_serves_the_group(tp):
    flashcomm.warmup(tp.group, device=tp.device)
    x = tp.move(torch.ones(1, 1))
    assert flashcomm.explain("all_reduce", x, group=tp.group).routes["all_reduce"].backend == tp.backend


@pytest.mark.each_chip
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_ops_match_float64(tp, dtype):
    check_fused_ops_match_float64(tp, dtype)


@pytest.mark.each_chip
@pytest.mark.parametrize("fusion", FUSIONS)
def test_shards_may_be_uneven_or_empty(tp, fusion):
    check_shards_may_be_uneven_or_empty(tp, fusion)


@pytest.mark.each_chip
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_empty_dimensions(tp, fusion):
    for k, n in [(0, 7), (256, 0)]:
        x, w, bias, expected = reducing_operands(tp, 5, [k] * tp.size, n, torch.float16)
        check_reducing_ops(tp, x, w, expected, bias=bias, fusion=fusion)
        check_all_gather_mm(tp, 5, k, n, torch.float16, fusion=fusion)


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
    check_plain_sums(tp, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64, torch.bool], ids=str)
def test_all_gather_moves_any_dtype_and_shape(tp, dtype):
    check_all_gather_moves_any_dtype_and_shape(tp, dtype)


@pytest.mark.each_chip
@pytest.mark.parametrize("out_dtype", [None, torch.float16, torch.float32], ids=str)
def test_int8_with_scales_that_differ_between_ranks(tp, out_dtype):
    check_int8_with_scales_that_differ_between_ranks(tp, out_dtype)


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
    check_inputs_are_kept_and_outputs_are_new(tp)


def test_inference_mode(tp):
    check_inference_mode(tp)


def test_a_refused_call_leaves_the_group_working(tp):
    with pytest.raises(ValueError, match=r"x is \[8, 96\] but w is \[128, 96\].*weight.t\(\)"):
        tp.op("mm_reduce_scatter", torch.ones(8, 96), torch.ones(128, 96))
    assert (tp.op("all_reduce", torch.ones(1, 1)) == tp.size).all()

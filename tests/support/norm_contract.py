"""Checks of the ops that sum in place or into a norm."""

import torch

from cpp_probe import ThroughCpp
from reference import DTYPES, Product, randn

ops = torch.ops.flashcomm
EPS = 0.25  # large enough to show in 16 bits


def invoke(tp, name, tensors, keywords):
    if isinstance(tp, ThroughCpp):
        return tp.call(name, tensors, keywords)
    group = [] if name == "add_rms_norm" else [tp.name]
    return getattr(ops, name)(*tensors, *group, **keywords)


def call(tp, name, *tensors, **keywords):
    """`(normed, residual)` on the CPU, from an op that must leave its inputs as they were."""
    moved = [tp.move(tensor) for tensor in tensors]
    kept = [tensor.clone() for tensor in tensors]
    keywords = {key: tp.move(v) if isinstance(v, torch.Tensor) else v for key, v in keywords.items()} | {"eps": EPS}
    results = invoke(tp, name, moved, keywords)
    assert all(torch.equal(now.cpu(), before) for now, before in zip(moved, kept, strict=True))
    assert all(result.is_contiguous() for result in results)
    return [result.cpu() for result in results]


def residual_and_weight(tokens, cols, dtype):
    return randn(tokens, cols, seed=70, dtype=dtype), randn(cols, seed=71, dtype=dtype)


def check(results, total, slack, residual, weight):
    """`total` is the exact sum, and `slack` the error that is allowed in each of its elements."""
    normed, added = results
    assert normed.dtype == added.dtype == residual.dtype
    assert normed.shape == added.shape == residual.shape
    finfo = torch.finfo(residual.dtype)
    exact = residual.double() + total
    assert ((added.double() - exact).abs() <= slack + finfo.eps * exact.abs()).all()
    wide = added.double()
    exact = wide / (wide.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double()
    tolerance = finfo.eps + 16 * torch.finfo(torch.float32).eps
    torch.testing.assert_close(normed.double(), exact, rtol=tolerance, atol=finfo.smallest_normal * finfo.eps)


def whole_numbers(tp, *shape, dtype):
    """This rank's part and the sum of all, which is exact in any order."""
    parts = [(randn(*shape, seed=rank) * 4).round() for rank in range(tp.size)]
    return parts[tp.rank].to(dtype), sum(parts).double()


def check_norm_ops_match_float64(tp):
    for dtype, tokens in [*((dtype, 37) for dtype in DTYPES), (torch.bfloat16, 1), (torch.float16, 0)]:
        residual, weight = residual_and_weight(tokens, 53, dtype)
        x, total = whole_numbers(tp, tokens, 53, dtype=dtype)
        check(call(tp, "all_reduce_norm", x, residual, weight), total, 0, residual, weight)
        check(call(tp, "add_rms_norm", x[None], residual[None], weight), x.double(), 0, residual[None], weight)

        xs = [randn(tokens, 259, seed=rank, dtype=dtype) for rank in range(tp.size)]
        ws = [(randn(53, 259, seed=50 + rank) / 8).to(dtype).t() for rank in range(tp.size)]
        product = Product(xs, ws, bias := randn(53, seed=99, dtype=dtype))
        for fusion in ("on", "off"):
            got = call(tp, "mm_all_reduce_norm", xs[tp.rank], ws[tp.rank], residual, weight, bias=bias, fusion=fusion)
            check(got, product.value, product.slack, residual, weight)


def check_all_reduce_in_place(tp):
    for shape, dtype in zip([(3, 33), (2, 5, 7), (9,), (), (0, 4), (4, 0)], DTYPES * 2, strict=True):
        x, total = whole_numbers(tp, *shape, dtype=dtype)
        assert invoke(tp, "all_reduce_", [x := tp.move(x)], {}) is None
        assert torch.equal(x.cpu().double(), total)

    # The ranks need not have the same strides, and what lies beside a view stays as it was.
    x, total = whole_numbers(tp, 4, 6, dtype=torch.bfloat16)
    expected = torch.ones(4, 12, dtype=x.dtype)
    pick = (lambda whole: whole[:, ::2]) if tp.rank == 1 else (lambda whole: whole[1:3].view(4, 6))
    pick(expected).copy_(x)
    whole = tp.move(expected.clone())
    invoke(tp, "all_reduce_", [pick(whole)], {})
    pick(expected).copy_(total)
    assert torch.equal(whole.cpu(), expected)

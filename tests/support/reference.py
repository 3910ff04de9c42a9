"""Inputs that every rank can make alike, and what float64 says that the ops must return."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def rows_per_rank(tokens, size, align=1):
    return -(-tokens // (size * align)) * align


def share_of(whole, rank, size, align=1):
    rows = rows_per_rank(len(whole), size, align)
    padded = whole.new_zeros(size * rows, *whole.shape[1:])
    padded[: len(whole)] = whole
    return padded[rank * rows : (rank + 1) * rows].clone()


class Product:
    """The sum over ranks of x @ w, plus bias, with the error that the working precision allows in each element."""

    def __init__(self, xs, ws, bias=None, dtype=None):
        self.dtype = dtype or xs[0].dtype
        partials = [x.double() @ w.double() for x, w in zip(xs, ws, strict=True)]
        offset = 0 if bias is None else bias.double()
        self.value = sum(partials) + offset
        magnitude = sum(partial.abs() for partial in partials) + abs(offset)
        accumulated = sum(x.double().abs() @ w.double().abs() for x, w in zip(xs, ws, strict=True))
        # Half an ulp for each of: the partial results, their sum, and the bias; fp32 accumulation within a matmul.
        finfo = torch.finfo(self.dtype)
        self.slack = 1.5 * finfo.eps * magnitude + 8 * torch.finfo(torch.float32).eps * accumulated
        self.slack += len(xs) * finfo.smallest_normal * finfo.eps

    def check(self, got, pick=lambda whole: whole):
        value, slack = pick(self.value), pick(self.slack)
        assert got.dtype == self.dtype, got.dtype
        assert got.shape == value.shape, (got.shape, value.shape)
        assert got.is_contiguous()
        error = (got.double() - value).abs()
        assert (error <= slack).all(), f"off by up to {error.max()}"


def poison_allocator(*sizes):
    """Leaves NaN in the memory that tensors of these sizes are likely to get."""
    garbage = [torch.full((size,), float("nan")) for size in sizes for _ in range(8)]
    del garbage

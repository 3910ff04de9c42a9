"""The ops of `torch.ops.flashcomm` as functions that take a process group and any leading shape.

`group` is a process group or 1-D device mesh; the default is the world. All leading dimensions count as tokens. `w` is
`[K, N]`, such as `linear.weight.t()`. `options` are the op's own keywords, such as `bias`, `fusion` and `align`; an
`x_scale` has the leading shape of `x`.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashcomm import _ops
from flashcomm._group import GroupLike, group_info

__all__ = [
    "add_rms_norm",
    "all_gather",
    "all_gather_mm",
    "all_reduce",
    "all_reduce_",
    "all_reduce_norm",
    "mm_all_reduce",
    "mm_all_reduce_norm",
    "mm_reduce_scatter",
    "reduce_scatter",
]


def all_reduce(x: Tensor, group: GroupLike = None, **options: Any) -> Tensor:
    """The sum of all ranks' `x`."""
    tp = group_info(group)
    return _ops.all_reduce(_rows(x), tp.name, group_size=tp.size, **options).view(x.shape)


def all_reduce_(x: Tensor, group: GroupLike = None, **options: Any) -> Tensor:
    """Replaces `x` with the sum of all ranks' `x`, and returns it."""
    tp = group_info(group)
    _ops.all_reduce_(x if x is None or x.dim() else x[None], tp.name, group_size=tp.size, **options)
    return x


def reduce_scatter(x: Tensor, group: GroupLike = None, **options: Any) -> Tensor:
    """This rank's `[local_tokens, N]` of the sum of all ranks' `[..., N]`, with zero pad rows."""
    tp = group_info(group)
    return _ops.reduce_scatter(_rows(x), tp.name, tp.size, **options)


def all_gather(x: Tensor, group: GroupLike = None, *, tokens: int | Sequence[int]) -> Tensor:
    """`[*tokens, ...]` from all ranks' `[local_tokens, ...]`. `tokens` is the real rows' count or leading shape."""
    tp, shape = group_info(group), _leading_shape(tokens)
    return _ops.all_gather(x, tp.name, num_tokens=math.prod(shape), group_size=tp.size).view(*shape, *x.shape[1:])


def mm_all_reduce(x: Tensor, w: Tensor, group: GroupLike = None, **options: Any) -> Tensor:
    """`all_reduce(x @ w) + bias`."""
    tp = group_info(group)
    y = _ops.mm_all_reduce(_rows(x), w, tp.name, group_size=tp.size, **_flat_scale(options))
    return y.view(*x.shape[:-1], y.shape[1])


def mm_reduce_scatter(x: Tensor, w: Tensor, group: GroupLike = None, **options: Any) -> Tensor:
    """`reduce_scatter(x @ w)`, with `bias` added to the real rows."""
    tp = group_info(group)
    return _ops.mm_reduce_scatter(_rows(x), w, tp.name, tp.size, **_flat_scale(options))


def all_gather_mm(
    x: Tensor, w: Tensor, group: GroupLike = None, *, tokens: int | Sequence[int], **options: Any
) -> Tensor:
    """`all_gather(x, tokens=tokens) @ w + bias`."""
    tp, shape = group_info(group), _leading_shape(tokens)
    y = _ops.all_gather_mm(x, w, tp.name, num_tokens=math.prod(shape), group_size=tp.size, **options)
    return y.view(*shape, y.shape[1])


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    """`(rms_norm(residual + x) * weight, residual + x)`. It talks to no other rank."""
    return _ops.add_rms_norm(x, residual, weight, eps=eps)


def all_reduce_norm(
    x: Tensor, residual: Tensor, weight: Tensor, group: GroupLike = None, *, eps: float, **options: Any
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm(all_reduce(x), residual, weight)`."""
    tp, rows = group_info(group), _residual_rows(residual, x)
    normed, summed = _ops.all_reduce_norm(_rows(x), rows, weight, tp.name, eps=eps, group_size=tp.size, **options)
    return normed.view(residual.shape), summed.view(residual.shape)


def mm_all_reduce_norm(
    x: Tensor, w: Tensor, residual: Tensor, weight: Tensor, group: GroupLike = None, *, eps: float, **options: Any
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm(mm_all_reduce(x, w), residual, weight)`."""
    tp, rows, options = group_info(group), _residual_rows(residual, x), _flat_scale(options)
    normed, summed = _ops.mm_all_reduce_norm(_rows(x), w, rows, weight, tp.name, eps=eps, group_size=tp.size, **options)
    return normed.view(residual.shape), summed.view(residual.shape)


def _residual_rows(residual: Tensor, x: Tensor) -> Tensor:
    """A residual of another leading shape stays as it is, for the op to refuse and tell the other ranks."""
    fits = residual is not None and x is not None and residual.shape[:-1] == x.shape[:-1]
    return _rows(residual) if fits else residual


def _rows(x: Tensor) -> Tensor:
    if x is None:  # the op names it, and tells the other ranks
        return x
    return x.flatten(0, -2) if x.dim() > 1 else x.reshape(1, x.numel())


def _flat_scale(options: dict[str, Any]) -> dict[str, Any]:
    scale = options.get("x_scale")
    return options if scale is None else options | {"x_scale": scale.flatten()}


def _leading_shape(tokens: int | Sequence[int]) -> Sequence[int]:
    return tokens if isinstance(tokens, (tuple, list)) else (tokens,)

"""Tensors that are not in memory, and of which any part can be read without the rest."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Box = tuple[slice, ...]  # for every dimension a start and a greater stop, with no step
_ELEMENTS_PER_BLOCK = 1 << 20


class LazyTensor(ABC):
    """`torch.cat`, `stack`, `transpose`, `split` and `chunk` take these, and return others."""

    shape: torch.Size

    @abstractmethod
    def read(self, box: Box) -> Tensor:
        """The values in `box`. They may be a view of a file, so copy them to keep them."""

    @property
    def whole(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    def equals(self, other: "LazyTensor") -> bool:
        return self is other or (
            self.shape == other.shape
            and all(torch.equal(self.read(box), other.read(box)) for box in blocks(self.whole))
        )

    def contiguous(self) -> "LazyTensor":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS[function](*args, **kwargs or {}) if function in _FUNCTIONS else NotImplemented


def blocks(box: Box) -> list[Box]:
    """A box, cut along its first dimension into pieces that take little memory."""
    if not box:
        return [box]
    rows, step = box[0], max(1, _ELEMENTS_PER_BLOCK // shape_of(box[1:]).numel())
    return [(slice(start, min(start + step, rows.stop)), *box[1:]) for start in range(rows.start, rows.stop, step)]


def shape_of(box: Box) -> torch.Size:
    return torch.Size(span.stop - span.start for span in box)


def _replace(values: Sequence[Any], dim: int, value: Any) -> tuple[Any, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


class _Concatenated(LazyTensor):
    def __init__(self, tensors: Sequence[LazyTensor], dim: int = 0) -> None:
        self._parts, self._dim = list(tensors), dim % len(tensors[0].shape)
        if len({_replace(part.shape, self._dim, None) for part in tensors}) > 1:
            raise ValueError(f"parts of the shapes {sorted({tuple(part.shape) for part in tensors})} do not fit")
        self._starts = [0, *accumulate(part.shape[dim] for part in tensors)]
        self.shape = torch.Size(_replace(tensors[0].shape, self._dim, self._starts[-1]))

    def read(self, box: Box) -> Tensor:
        wanted, out = box[self._dim], None
        for index in range(bisect_right(self._starts, wanted.start) - 1, bisect_left(self._starts, wanted.stop)):
            part, (start, stop) = self._parts[index], self._starts[index : index + 2]
            first, last = max(start, wanted.start), min(stop, wanted.stop)
            if first >= last:
                continue
            piece = part.read(_replace(box, self._dim, slice(first - start, last - start)))
            if (first, last) == (wanted.start, wanted.stop):
                return piece
            # Piece by piece, since each one keeps its pages of the file in memory. They may differ in type.
            out = piece.new_empty(shape_of(box)) if out is None else out.to(torch.promote_types(out.dtype, piece.dtype))
            out.narrow(self._dim, first - wanted.start, last - first).copy_(piece)
        assert out is not None
        return out


class _Unsqueezed(LazyTensor):
    def __init__(self, tensor: LazyTensor, dim: int) -> None:
        self._tensor, self._dim = tensor, dim % (len(tensor.shape) + 1)
        self.shape = torch.Size((*tensor.shape[: self._dim], 1, *tensor.shape[self._dim :]))

    def read(self, box: Box) -> Tensor:
        return self._tensor.read(box[: self._dim] + box[self._dim + 1 :]).unsqueeze(self._dim)


class _Transposed(LazyTensor):
    def __init__(self, tensor: LazyTensor, dim0: int, dim1: int) -> None:
        self._tensor, self._order = tensor, list(range(len(tensor.shape)))
        self._order[dim0], self._order[dim1] = self._order[dim1], self._order[dim0]
        self.shape = torch.Size(tensor.shape[dim] for dim in self._order)

    def read(self, box: Box) -> Tensor:
        return self._tensor.read(tuple(box[dim] for dim in self._order)).permute(self._order)


class _Narrowed(LazyTensor):
    def __init__(self, tensor: LazyTensor, dim: int, start: int, length: int) -> None:
        self._tensor, self._dim, self._start = tensor, dim % len(tensor.shape), start
        self.shape = torch.Size(_replace(tensor.shape, self._dim, length))

    def read(self, box: Box) -> Tensor:
        span = box[self._dim]
        return self._tensor.read(_replace(box, self._dim, slice(span.start + self._start, span.stop + self._start)))


def _stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    return _Concatenated([_Unsqueezed(tensor, dim) for tensor in tensors], dim)


def _cut_like(function: Callable[..., Sequence[Tensor]]) -> Callable[..., tuple[LazyTensor, ...]]:
    def cut(tensor: LazyTensor, how: Any, dim: int = 0) -> tuple[LazyTensor, ...]:
        sizes = [part.shape[dim] for part in function(torch.empty(tensor.shape, device="meta"), how, dim)]
        return tuple(_Narrowed(tensor, dim, *span) for span in zip([0, *accumulate(sizes)], sizes, strict=False))

    return cut


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _Concatenated,
    torch.stack: _stack,
    torch.transpose: _Transposed,
    torch.split: _cut_like(torch.split),
    torch.chunk: _cut_like(torch.chunk),
}

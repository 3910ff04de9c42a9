"""Lets `load_weight` take a tensor that is still in its file, and read only this rank's share."""

from typing import Any

import torch
from torch import Tensor

from flashcomm.layers.partition import spans_of


class LazyMatrix:
    """Some rows of a matrix from safetensors' `get_slice`, with as much of a tensor's interface as loading needs."""

    def __init__(self, source: Any, rows: range) -> None:
        self._source, self._rows = source, rows
        self.shape, self.dtype = torch.Size([len(rows), source.get_shape()[1]]), source[:1, :1].dtype

    def __getitem__(self, box: tuple[slice, slice]) -> Tensor:
        rows, cols = self._rows[box[0]], range(self.shape[1])[box[1]]
        if not rows or not cols:
            return torch.empty(len(rows), len(cols), dtype=self.dtype, device="cpu")
        return self._source[rows.start : rows.stop, cols.start : cols.stop]

    def numel(self) -> int:
        return self.shape.numel()

    def split(self, sizes: list[int]) -> list["LazyMatrix"]:
        return [LazyMatrix(self._source, self._rows[span.start : span.stop]) for span in spans_of(sizes)]


def as_loadable(name: str, tensor: Any) -> Any:
    """A tensor, or for a lazy weight a `LazyMatrix`. What else is lazy is small, and is read whole."""
    if isinstance(tensor, (Tensor, LazyMatrix)):
        return tensor
    if not hasattr(tensor, "get_shape"):
        raise TypeError(f"load_weight takes a tensor or safetensors' get_slice, not {type(tensor).__name__}")
    shape = tensor.get_shape()
    return LazyMatrix(tensor, range(shape[0])) if name == "weight" and len(shape) == 2 else tensor[...]

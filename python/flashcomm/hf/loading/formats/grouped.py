"""Integer weights with a scale and a zero point for each group of input features, however a format stores them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm.hf.loading.checkpoint import Checkpoint, StoredTensor
from flashcomm.hf.loading.formats.base import QuantizedWeight, describe
from flashcomm.hf.loading.lazy import Box
from flashcomm.hf.prequantized import PackedLinear
from flashcomm.quantization.packed import BLOCK, Columns

SCALE_FORMATS = ("F16", "BF16", "F32")


class GroupedLinear(PackedLinear, ABC):
    """A weight is `scale * (code - zero)`. Making one checks its tensors, and takes all but the bias."""

    weight: QuantizedWeight

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name

    def _describe(self, codes: StoredTensor, shape: tuple[int, int], bits: int, scales: str, group_size: int) -> None:
        """`scales` is their format."""
        super().__init__(QuantizedWeight(self, codes, shape), self._checkpoint.tensors.get(f"{self._name}.bias"))
        self.encoding, self._bits, self._group_size = f"U{bits}_{scales}", bits, group_size
        self._group_count = -(-shape[1] // group_size)
        self._index: StoredTensor | None = None  # each input feature's group, under activation order

    def _has(self, suffix: str) -> bool:
        return f"{self._name}.{suffix}" in self._checkpoint.tensors

    def _take(self, suffix: str, formats: Collection[str], shape: tuple[int | None, ...]) -> StoredTensor:
        """A size of None may be any."""
        if not self._has(suffix):
            raise self._checkpoint.lacks(f"{self._name}.{suffix}")
        tensor = self._checkpoint.tensors.pop(f"{self._name}.{suffix}")
        fits = len(tensor.shape) == len(shape) and all(
            size == wanted or (wanted is None and size) for size, wanted in zip(tensor.shape, shape, strict=True)
        )
        if tensor.format not in formats or not fits:
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{tensor} is {describe(tensor)}, but must be {' or '.join(formats)} [{sizes}]")
        return tensor

    @abstractmethod
    def _codes(self, rows: range, cols: range) -> Tensor:
        """As uint8."""

    @abstractmethod
    def _scales(self, rows: range) -> Tensor:
        """`[rows, groups]`, as are the zero points, in uint8."""

    @abstractmethod
    def _zeros(self, rows: range) -> Tensor: ...

    @cached_property
    def _groups(self) -> Tensor:
        if self._index is None:
            return torch.arange(self.weight.shape[1], device="cpu") // self._group_size
        groups = self._index.read(self._index.whole).long()
        if groups.min() < 0 or groups.max() >= self._group_count:
            raise ValueError(f"{self._index} is damaged: it must name groups from 0 to {self._group_count - 1}")
        return groups

    def columns(self, cols: range) -> Columns:
        """Each group's features are gathered, and padded to whole blocks."""
        groups, features = self._groups[cols.start : cols.stop].sort(stable=True)
        present, counts = groups.unique_consecutive(return_counts=True)
        padding = -counts % BLOCK
        places = torch.arange(len(groups), device="cpu") + (padding.cumsum(0) - padding).repeat_interleave(counts)
        blocks = present.repeat_interleave((counts + padding) // BLOCK)
        return Columns.at(torch.empty_like(places).index_put_([features], places), blocks)

    def pack(self, out: Tensor, first_row: int, rows: range, cols: range, columns: Columns) -> None:
        codes, scales = self._codes(rows, cols), self._scales(rows)[:, columns.sources]
        if not scales.isfinite().all():
            raise ValueError(f"the scales of {self.weight} are not all finite")
        if len(columns.order):
            codes = codes.index_select(1, columns.order.clamp(min=0))
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % BLOCK))
        tensors = codes, scales, self._zeros(rows)[:, columns.sources]
        _ops.pack_codes(out, first_row, *(each.contiguous() for each in tensors))

    def read_values(self, box: Box) -> Tensor:
        rows, cols = (range(span.start, span.stop) for span in box)
        groups = self._groups[box[1]]
        return (self._codes(rows, cols).float() - self._zeros(rows)[:, groups]) * self._scales(rows)[:, groups]

    def _fields(self, stored: StoredTensor, wanted: range, others: range, dim: int, addend: int = 0) -> Tensor:
        """The `wanted` codes that int32 words hold along `dim`, as `[others, wanted]`. Each word gains `addend`."""
        count = 32 // self._bits
        box = [slice(others.start, others.stop)]
        box.insert(dim, slice(wanted.start // count, -(-wanted.stop // count)))
        words = stored.read(tuple(box)).movedim(dim, 1) + addend
        return (
            self._split(words.flatten().view(torch.uint8))
            .view(len(others), -1)
            .narrow(1, wanted.start % count, len(wanted))
        )

    def _split(self, data: Tensor) -> Tensor:
        """The codes in the bytes of some words, in order."""
        if self._bits == 8:
            return data
        wide = data.short()
        return (wide & 15 | (wide & 240) << 4).view(torch.uint8)


def rows_of(stored: StoredTensor, rows: range, dim: int = 0) -> Tensor:
    """Of a matrix that has the output features along `dim`."""
    box = list(stored.whole)
    box[dim] = slice(rows.start, rows.stop)
    return stored.read(tuple(box)).movedim(dim, 0)

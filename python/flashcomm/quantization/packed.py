"""Weights of a few bits, packed with their scales into one uint8 tensor. csrc/weights/packed.h has the layout.

That tensor has a row for each output feature, but it is one whole: it is written by the `pack_` ops, and never cut.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashcomm import _huge_pages, _ops
from flashcomm.quantization.scheme import Held, Linear, Shard, StoredRows, check_float
from flashcomm.quantization.unquantized import Unquantized

BLOCK = 32  # input features that share a scale
# What `int4` uses. The embedding and the head lose far more than other weights at four bits.
INT4, VOCABULARY = "U4_BF16", "U6_BF16"
_ELEMENTS_AT_ONCE = 1 << 20


class Columns(NamedTuple):
    """Where a rank's input features lie in the blocks of a packed weight."""

    features: int
    sources: Tensor  # for each block, the stored block or group that it is cut from
    order: Tensor  # for each place in the blocks, its feature or -1; empty if the features are in order
    blocks_per_group: int = 1  # of the stored ones, in an encoding with two levels of scales

    @classmethod
    def in_order(cls, features: int) -> "Columns":
        return cls.at(torch.arange(features, device="cpu"), torch.arange(-(-features // BLOCK), device="cpu"))

    @classmethod
    def at(cls, places: Tensor, sources: Tensor) -> "Columns":
        """`places` has each feature's."""
        features = torch.arange(len(places), dtype=torch.int32, device="cpu")
        if torch.equal(places, features.long()):
            return cls(len(places), sources, features[:0])
        return cls(len(places), sources, features.new_full([len(sources) * BLOCK], -1).index_put_([places], features))


class Layout:
    """That of one matrix. `parts` gives the encoding and the number of some rows, one after another."""

    def __init__(self, parts: Sequence[tuple[str, int]], columns: Columns) -> None:
        runs = [(name, sum(rows for _, rows in run)) for name, run in itertools.groupby(parts, lambda part: part[0])]
        groups = columns.sources // columns.blocks_per_group
        self._header, self._size = _ops.lay_out_packed(
            *zip(*runs, strict=True), columns.features, groups, columns.order
        )
        self.rows = sum(rows for _, rows in runs)
        self.row_bytes = -(-self._size // (4 * self.rows)) * 4 if self.rows else 0

    def begin(self, matrix: Tensor) -> None:
        """Writes all but the rows."""
        if self.rows:
            matrix.view(-1)[: len(self._header)] = self._header
            matrix.view(-1)[self._size :] = 0


def empty(shape: Sequence[int], device: torch.device) -> Tensor:
    if device.type not in ("cpu", "meta"):
        raise ValueError(
            f"weights of GGUF, GPTQ, AWQ, W4A16 and int4 run only on a CPU or in an HCCL group, not on {device}; "
            "use W8A8 or the unquantised model there"
        )
    return _huge_pages.empty(shape, torch.uint8, device)


def pieces(rows: range, width: int) -> list[range]:
    """Whole strips of 16 rows that take little memory."""
    step = max(_ELEMENTS_AT_ONCE // max(width, 1) // 16, 1) * 16
    return [rows[start : start + step] for start in range(0, len(rows), step)]


class Packed(Unquantized):
    """The matmul rounds x to int8 in blocks by itself, so to a layer the activations are as they are."""

    title = "packed"
    weight_dtype = torch.uint8

    def _quantize_weight(self, weight: Tensor, encoding: str = INT4) -> dict[str, Tensor]:
        layout = Layout([(encoding, weight.shape[-2])], Columns.in_order(weight.shape[-1]))
        held = empty([*weight.shape[:-1], layout.row_bytes], weight.device)
        if not held.is_meta:
            for index in itertools.product(*map(range, weight.shape[:-2])):
                self.write(held[index], 0, weight[index], encoding)
        return {"weight": held}

    def hold_vocabulary(self, weight: Tensor) -> Held:
        return Held.of(self, self._quantize_weight(weight, VOCABULARY), weight.shape[1])

    def from_cpu(
        self, packed: Tensor, in_features: int, like: Tensor, is_vocabulary: bool = False
    ) -> dict[str, Tensor]:
        """What it holds for a matrix, or a stack of them, that has been packed."""
        return {"weight": packed}

    def look_up(self, layer: Linear, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return _ops.unpack_rows(layer.weight, rows, layer.in_features, dtype)

    def slice(self, name: str, whole: Tensor, shard: Shard, like: Tensor) -> dict[str, Tensor]:
        return {"weight": shard.of_matrix(check_float(whole)).to(like)}

    def write(self, held: Tensor, first_row: int, rows: Tensor, encoding: str = INT4) -> None:
        if held.dtype is not torch.uint8:  # a bias
            return super().write(held, first_row, rows)
        Layout([(encoding, len(held))], Columns.in_order(rows.shape[1])).begin(held)
        for piece in pieces(range(len(rows)), rows.shape[1]):
            _ops.pack_floats(held, first_row + piece.start, rows[piece.start : piece.stop].float().contiguous())

    def input_form(self, rows: StoredRows) -> Any:
        return self, rows.column_order()

"""Cuts one rank's share out of a model's weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.layers.base import check_plain, span_of
from flashcomm.layers.linear import ColumnParallelLinear, RowParallelLinear
from flashcomm.layers.shares import Reader


class Sharder(NamedTuple):
    tp: GroupInfo
    config: Config
    reader: Reader

    def merge_columns(self, module: nn.Module, rows: Sequence[Mapping[str, Sequence[range]]]) -> ColumnParallelLinear:
        """Takes several projections of one input out of `module`, and returns them as one layer.

        `rows[rank]` gives, by projection name, the rows of its weight that the rank holds.
        """
        parts = [(getattr(module, name), span) for name, spans in rows[self.tp.rank].items() for span in spans]
        weight = self.reader.join([(linear.weight, span) for linear, span in parts])
        bias = None
        if any(linear.bias is not None for linear, _ in parts):
            bias = weight.new_zeros(len(weight))
            for target, (linear, span) in zip(bias.split([len(span) for _, span in parts]), parts, strict=True):
                if linear.bias is not None:
                    target.copy_(self.reader.take(linear.bias, [span]))
        for name in rows[0]:
            delattr(module, name)
        sizes = [sum(len(span) for spans in share.values() for span in spans) for share in rows]
        return ColumnParallelLinear(weight, bias, self.tp, shard_sizes=sizes, config=self.config)

    def split_rows(self, linear: Any, sizes: Sequence[int]) -> RowParallelLinear:
        weight = self.reader.take(linear.weight, [span_of(sizes, self.tp.rank)], dim=1)
        bias = None if linear.bias is None else self.reader.take(linear.bias)
        return RowParallelLinear(weight, bias, self.tp, shard_sizes=sizes, config=self.config)


class Block(Protocol):
    """A way to split one block of a decoder layer, such as its attention."""

    def check(self, block: Any, name: str, sharder: Sharder) -> None:
        """Refuses, by `name`, a block that `split` would not reproduce."""

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        """The block, sharded. Its forward takes a `ctx`."""


def check_projections(block: nn.Module, name: str, *projections: str) -> None:
    for projection in projections:
        check_plain(getattr(block, projection), nn.Linear, f"{name}.{projection}")

"""Cuts one rank's share out of a model's weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from flashcomm._group import Member
from flashcomm.config import Config
from flashcomm.layers.base import span_of
from flashcomm.layers.linear import ColumnParallelLinear, RowParallelLinear


class Sharder:
    def __init__(self, member: Member, config: Config) -> None:
        self.member = member
        self.config = config

    def read(self, parameter: Tensor, span: range, dim: int = 0) -> Tensor:
        """A slice of one of the model's parameters; it may be a view."""
        return parameter.detach().narrow(dim, span.start, len(span))

    def take(self, parameter: Tensor, spans: Sequence[range] | None = None, dim: int = 0) -> Tensor:
        """A contiguous copy of some slices of a parameter, or of all of it."""
        spans = [range(parameter.shape[dim])] if spans is None else spans
        return torch.cat([self.read(parameter, span, dim) for span in spans], dim).contiguous()

    def merge_columns(self, module: nn.Module, rows: Sequence[Mapping[str, Sequence[range]]]) -> ColumnParallelLinear:
        """Takes several projections of one input out of `module`, and returns them as one layer.

        `rows[rank]` gives, by projection name, the rows of its weight that the rank holds.
        """
        parts = [(getattr(module, name), span) for name, spans in rows[self.member.rank].items() for span in spans]
        weight = torch.cat([self.read(linear.weight, span) for linear, span in parts]).contiguous()
        bias = None
        if any(linear.bias is not None for linear, _ in parts):
            bias = torch.cat(
                [weight.new_zeros(len(s)) if linear.bias is None else self.read(linear.bias, s) for linear, s in parts]
            )
        for name in rows[0]:
            delattr(module, name)
        sizes = [sum(len(span) for spans in share.values() for span in spans) for share in rows]
        return ColumnParallelLinear(weight, bias, self.member, shard_sizes=sizes, config=self.config)

    def split_rows(self, linear: Any, sizes: Sequence[int]) -> RowParallelLinear:
        weight = self.take(linear.weight, [span_of(sizes, self.member.rank)], dim=1)
        bias = None if linear.bias is None else self.take(linear.bias)
        return RowParallelLinear(weight, bias, self.member, shard_sizes=sizes, config=self.config)


class Block(Protocol):
    """A way to split one block of a decoder layer, such as its attention."""

    def replaced(self, block: Any) -> Sequence[str]:
        """The names of the block's nn.Linear modules that `split` replaces."""

    def split(self, block: Any, sharder: Sharder) -> nn.Module:
        """The block, sharded. Its forward takes a `ctx`."""

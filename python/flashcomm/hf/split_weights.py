"""Cuts one rank's share out of a block's weights, and installs the modules that hold it."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.hf.block import Block, Edges
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.mixins import mix_in
from flashcomm.hf.prequantized import StoredReader, can_merge, stored_of
from flashcomm.hf.projections import BlockColumn, BlockRow, Gather, MergedPart, SharedRow, Sum
from flashcomm.layers.partition import Partition, spans_of
from flashcomm.layers.reader import Reader
from flashcomm.quantization.scheme import frozen

Spans = Sequence[range]
# A rank with no group, whose sums are its own results. The fast route's probe runs as one.
ALONE = GroupInfo("", 0, 1, "cpu")


def is_transposed(linear: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is `[in, out]`."""
    return type(linear).__name__ == "Conv1D" and type(linear).__module__ == "transformers.pytorch_utils"


def out_features(linear: Any) -> int:
    return linear.weight.shape[1 if is_transposed(linear) else 0]


def in_features(linear: Any) -> int:
    return linear.weight.shape[0 if is_transposed(linear) else 1]


class Splitter:
    like: Tensor  # of the activations' type and device
    hidden_size = 1  # only `explain` needs it

    def __init__(self, tp: GroupInfo, config: Config, reader: Reader) -> None:
        self.tp, self.config, self.reader = tp, config, reader
        self.partition, self.state = Partition.of(tp, config), ForwardPass(tp)
        self._bias_parts: list[tuple[Tensor, Tensor]] = []  # a bias, and this rank's part of what it still lacks

    @property
    def stored(self) -> StoredReader:
        return StoredReader(self.reader, self.like)

    def split_columns(self, block: nn.Module, name: str, shares: Sequence[Spans]) -> BlockColumn:
        """Replaces a projection. `shares[rank]` are the output features that the rank holds."""
        layer = self._column_layer(block, [{name: spans} for spans in shares])
        setattr(block, name, layer)
        return layer

    def merge_columns(
        self,
        block: nn.Module,
        name: str,
        shares: Sequence[Mapping[str, Spans]],
        padding: Mapping[str, tuple[int, int]] | None = None,
    ) -> BlockColumn | None:
        """Merges projections of one input into the layer `name`. `padding` puts zeros around a part's output.

        If a checkpoint has quantised them differently, each is split alone, and there is no such layer.
        """
        if not can_merge([getattr(block, part) for part in shares[0]]):
            for part in shares[0]:
                alone = self.split_columns(block, part, [share[part] for share in shares])
                alone.padding = (padding or {}).get(part, (0, 0))
            return None
        layer, mine = self._column_layer(block, shares), shares[self.tp.rank]
        setattr(block, name, layer)
        outputs = spans_of([sum(map(len, spans)) for spans in mine.values()])
        for part, span in zip(mine, outputs, strict=True):
            setattr(block, part, MergedPart(layer, span, (padding or {}).get(part, (0, 0))))
        return layer

    def split_rows(self, block: nn.Module, name: str, spans: Spans, *, reduce: bool = True) -> BlockRow:
        """Replaces a projection. `spans[rank]` are the input features that the rank holds."""
        linear, cols, sizes = getattr(block, name), spans[self.tp.rank], [len(span) for span in spans]
        options: dict[str, Any] = {"shard_sizes": sizes, "reduce": reduce and self.tp != ALONE, "config": self.config}
        kind = BlockRow if reduce else SharedRow
        if stored := stored_of(linear):
            held, rest = self.stored.linear([(stored, range(out_features(linear)))], cols)
            layer = kind._holding(held, self.like, self.tp, **options)
            if rest is not None:
                self._bias_parts.append((held.tensors["bias"], rest))
        else:
            bias = None if linear.bias is None else self.reader.take(linear.bias)
            layer = kind(self._weight([(linear, cols)], dim=1), bias, self.tp, **options)
        layer._pass = self.state
        setattr(block, name, layer)
        return layer

    def complete_biases(self) -> None:
        """Collective. Adds to biases the terms that span a weight's whole rows, of which each rank read a part."""
        for bias, part in self._bias_parts:
            bias += _ops.stack_ranks(part, self.tp).sum(0)
        self._bias_parts.clear()

    def slice_parameter(self, module: nn.Module, name: str, spans: Spans) -> None:
        setattr(module, name, frozen(self.reader.take(getattr(module, name), spans)))

    def add_edges(
        self,
        block: nn.Module,
        result: Literal["summed", "partial", "whole"],
        *,
        gathering: BlockColumn | None = None,
        masks_input: bool = False,
        outermost: bool = True,
        exact_wire: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Makes a block of a module. `gathering` is the projection that alone reads its input, if there is one.

        `dtype` is that of the sum of partial results, which may themselves be wider.
        """
        input_name = next(iter(inspect.signature(block.forward).parameters))
        edged = mix_in(block, Block)
        edged._pass, edged._edges = self.state, Edges(input_name, result, gathering is not None, masks_input)
        if gathering is not None:
            gathering.gathers = True
        elif outermost:
            edged.input_gather = Gather(self.like, self.tp, self.config)
        if result == "partial":
            config = dataclasses.replace(self.config, wire="exact") if exact_wire else self.config
            edged.output_sum = Sum(self.like.to(dtype=dtype), self.hidden_size, self.tp, config)
        return edged

    def _column_layer(self, block: nn.Module, shares: Sequence[Mapping[str, Spans]]) -> BlockColumn:
        parts = [(getattr(block, name), span) for name, spans in shares[self.tp.rank].items() for span in spans]
        sizes = [sum(len(span) for spans in share.values() for span in spans) for share in shares]
        if stored_of(parts[0][0]):
            held = self.stored.local([(stored_of(linear), span) for linear, span in parts])
            layer = BlockColumn._holding(held, self.like, self.tp, shard_sizes=sizes, config=self.config)
        else:
            layer = BlockColumn(*self._rows(parts), self.tp, shard_sizes=sizes, config=self.config)
        layer._pass = self.state
        return layer

    def _rows(self, parts: Sequence[tuple[Any, range]]) -> tuple[Tensor, Tensor | None]:
        """These output features' weights and biases, joined."""
        weight, bias = self._weight(parts, dim=0), None
        if any(linear.bias is not None for linear, _ in parts):
            bias = weight.new_zeros(len(weight))
            for target, (linear, span) in zip(bias.split([len(span) for _, span in parts]), parts, strict=True):
                if linear.bias is not None:
                    target.copy_(self.reader.take(linear.bias, [span]))
        return weight, bias

    def _weight(self, parts: Sequence[tuple[Any, range]], dim: int) -> Tensor:
        """Slices along `dim` of `[out, in]` weights, joined."""
        weights = [(linear.weight, span) for linear, span in parts]
        reader = self.reader.for_layer(self.config)
        if is_transposed(parts[0][0]):
            weight = reader.join(weights, 1 - dim).t()
            return reader.empty(weight, weight.shape).copy_(weight)
        return reader.join(weights, dim)

"""The edges of a block, such as an attention or an MLP. Between them runs the block's own forward, on all tokens."""

import dataclasses
from typing import Any, Literal

from torch import Tensor, nn

from flashcomm import _ops
from flashcomm.context import FC1Context, gather_sequence, shard_sequence
from flashcomm.hf.forward_pass import ForwardPass


@dataclasses.dataclass(frozen=True)
class Edges:
    input_name: str  # of the forward's first argument
    # What the forward returns: the sum from a row-parallel projection, this rank's partial result, or a whole result.
    result: Literal["summed", "partial", "whole"]
    fused_gather: bool = False  # under FC1 the block's one column-parallel projection gathers its input
    masks_input: bool = False  # given an attention mask, the forward applies it to its input


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    """Which of an attention block's heads are real, and not padding."""

    first: int
    counts: tuple[int, ...]  # on each rank


class Block(nn.Module):
    """Mixed into a block. Under FC1 it takes and returns this rank's rows."""

    _pass: ForwardPass
    _edges: Edges
    _heads: HeadLayout | None = None
    input_gather: Any
    output_sum: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state, edges = self._pass, self._edges
        ctx, state.in_block = state.ctx, True
        try:
            if ctx is not None and args:
                args = self._whole_input(args[0], ctx, kwargs), *args[1:]
            elif ctx is not None:
                kwargs[edges.input_name] = self._whole_input(kwargs[edges.input_name], ctx, kwargs)
            if edges.result != "summed":
                state.ctx = None  # any block inside this one sees all tokens
            out = super().forward(*args, **kwargs)
        finally:
            state.ctx = ctx
            state.leave_block()
        if not isinstance(out, tuple):
            return self._finish(out, ctx)
        return self._finish(out[0], ctx), *self._with_all_heads(out[1:])

    def _whole_input(self, shard: Tensor, ctx: FC1Context, kwargs: dict[str, Any]) -> Tensor:
        edges, state = self._edges, self._pass
        if not edges.fused_gather:
            return self.input_gather(shard, ctx)
        if edges.masks_input and kwargs.get("attention_mask") is not None:
            return gather_sequence(shard, ctx)
        # The forward reads only its shape and type. NaN would show it if anything read more.
        state.shard, state.placeholder = shard, shard.new_full((), float("nan")).expand(*ctx.shape, shard.shape[-1])
        return state.placeholder

    def _finish(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        if self._edges.result == "partial":
            return self.output_sum(x, ctx)
        return shard_sequence(x, ctx) if self._edges.result == "whole" and ctx is not None else x

    def _with_all_heads(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """An attention's other outputs. The first is this rank's `[batch, heads, queries, keys]` weights, or None."""
        heads = self._heads
        if heads is None or not self._pass.output_attentions or not outputs or not isinstance(outputs[0], Tensor):
            return outputs
        tp = self._pass.tp
        own = outputs[0].narrow(1, heads.first, heads.counts[tp.rank])
        return _ops.join_shards(own, 1, heads.counts, tp), *outputs[1:]

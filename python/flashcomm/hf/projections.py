"""The modules that take the place of a block's projections, and the collectives at a block's edges."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.context import FC1Context, gather_sequence, token_rows
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.layers.base import ParallelLayer, PlannedCall, placeholder, planned_sum, sum_type
from flashcomm.layers.linear import ColumnParallelLinear, RowParallelLinear


def _rows_to_gather(x: Tensor, state: ForwardPass) -> Tensor:
    """The rows for which a projection's input stands, while it is FC1's placeholder."""
    if x is not state.placeholder or state.shard is None:
        raise RuntimeError("a block changes its input before it projects it, so FC1 cannot serve it; set fc1='off'")
    return state.shard


class BlockColumn(ColumnParallelLinear):
    """A column-parallel projection. As the only reader of its block's input, it also does FC1's gather."""

    _pass: ForwardPass
    gathers = False
    padding = (0, 0)  # the zeros before and after its output, for heads that cost no weights

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        if ctx is None and self._pass.shard is not None:
            x, ctx = _rows_to_gather(x, self._pass), self._pass.ctx
        y = super().forward(x, ctx)
        return pad(y, self.padding) if any(self.padding) else y

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        return super()._planned_call(ctx) if self.gathers else None


class BlockRow(RowParallelLinear):
    """A row-parallel projection that ends a block. It ignores the input features of padding heads."""

    _pass: ForwardPass
    real_features: tuple[int, int] | None = None  # the first, and how many

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        if self.real_features is not None:
            x = x.narrow(-1, *self.real_features)
        return super().forward(x, self._pass.ctx if ctx is None else ctx)


class SharedRow(BlockRow):
    """Ends a shared expert whose partial result is summed with the routed experts'.

    In 16 bits on the CPU that result would be rounded. So there it is summed at once, and counts on rank 0 alone.
    """

    @property
    def reduce(self) -> bool:
        return sum_type(self._like) != self._like.dtype

    @reduce.setter
    def reduce(self, value: bool) -> None:
        """It follows the weight's type and device."""

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        y = super().forward(x, ctx)
        if not self.reduce:
            return y
        return y.float() if self._tp.rank == 0 else torch.zeros_like(y, dtype=torch.float32)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        return super()._planned_call(ctx._replace(enabled=False))


class MergedPart(nn.Module):
    """One of several projections that were merged, such as `q_proj` of `qkv_proj`. They share one matmul."""

    def __init__(self, merged: BlockColumn, features: range, padding: tuple[int, int]) -> None:
        super().__init__()
        self._merged = (merged,)  # in a tuple, since it is the block's submodule and not ours
        self.start, self.stop, self.padding = features.start, features.stop, padding

    @property
    def weight(self) -> Tensor:
        return self._merged[0].weight[self.start : self.stop]

    @property
    def bias(self) -> Tensor | None:
        bias = self._merged[0].bias
        return None if bias is None else bias[self.start : self.stop]

    def forward(self, x: Tensor) -> Tensor:
        merged = self._merged[0]
        state = merged._pass
        inputs = (x,) if state.shard is None else (_rows_to_gather(x, state), state.ctx)
        if state.projected is not None and state.projected[0] is x:
            y = state.projected[1]
        else:
            y = merged(*inputs)
            state.projected = (x, y) if state.in_block else None
        part = y[..., self.start : self.stop]
        return pad(part, self.padding) if any(self.padding) else part

    def extra_repr(self) -> str:
        return f"features {self.start} to {self.stop} of the merged projection"


class _Edge(ParallelLayer):
    def __init__(self, like: Tensor, tp: GroupInfo, config: Config) -> None:
        super().__init__(tp, config)
        self._keep_dtype_of(like)


class Gather(_Edge):
    """FC1's gather, for a block that needs its whole input."""

    def forward(self, x: Tensor, ctx: FC1Context) -> Tensor:
        return gather_sequence(x, ctx)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        rows = placeholder(self._like, ctx.local_tokens, 1)
        return PlannedCall("all_gather", rows, None, {"num_tokens": ctx.num_tokens}) if ctx.enabled else None


class Sum(_Edge):
    """Sums the partial results of a block that does not end in one matmul. On the CPU they may be float32."""

    def __init__(self, like: Tensor, features: int, tp: GroupInfo, config: Config) -> None:
        super().__init__(like, tp, config)
        self._features = features

    def forward(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp, wire = self._tp, self._config.wire
        if ctx is None:
            y = _ops.all_reduce(x.flatten(0, -2), tp.name, group_size=tp.size, wire=wire).view(x.shape)
        else:
            y = _ops.reduce_scatter(token_rows(x, ctx), tp.name, tp.size, align=ctx.align, wire=wire)
        return y.to(self._like.dtype) if y.is_cpu and y.dtype is torch.float32 else y

    def _planned_call(self, ctx: FC1Context) -> PlannedCall:
        return planned_sum(self._like, self._features, ctx, self._config.wire)

"""Linear layers split by output (column-parallel) or by input (row-parallel)."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm._group import GroupLike, GroupInfo, group_info
from flashcomm.config import Config
from flashcomm.context import FC1Context, check_sharded
from flashcomm.layers.base import ParallelLayer, PlannedCall, blank, check_plain, frozen, span_of, split_evenly
from flashcomm.layers.quantization import KeepsScales, prepare_weight
from flashcomm.layers.shares import Reader

_Layer = TypeVar("_Layer", bound="ParallelLinear")


class ParallelLinear(ParallelLayer, KeepsScales):
    weight_scale: Tensor | None
    _split_dim: ClassVar[int]  # of the [out, in] weight

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        group: GroupLike | GroupInfo,
        shard_sizes: Sequence[int] | None,
        config: Config | None,
    ) -> None:
        super().__init__(group, config)
        name = type(self).__name__
        if not isinstance(weight, Tensor):
            raise TypeError(f"{name} takes this rank's weight; to shard an nn.Linear, use {name}.from_linear")
        if weight.dim() != 2:
            raise ValueError(f"{name}: weight is {list(weight.shape)}, but must be [out_features, in_features]")
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != weight.shape[:1]):
            given = list(bias.shape) if isinstance(bias, Tensor) else f"a {type(bias).__name__}"
            raise ValueError(f"{name}: weight is {list(weight.shape)}, so bias must be [{len(weight)}], not {given}")
        own = weight.shape[self._split_dim]
        if shard_sizes is not None and (len(shard_sizes) != self._tp.size or shard_sizes[self._tp.rank] != own):
            raise ValueError(
                f"{name}: shard_sizes is {list(shard_sizes)}, but must have {self._tp.size} entries, "
                f"with {own} for rank {self._tp.rank}"
            )
        self._keep_dtype_of(weight)
        self.weight, scale = prepare_weight(weight, self._config)
        self.register_buffer("weight_scale", scale)
        self.bias = None if bias is None else frozen(bias)
        self.shard_sizes = None if shard_sizes is None else list(shard_sizes)

    @classmethod
    def from_linear(
        cls: type[_Layer],
        linear: nn.Linear,
        group: GroupLike = None,
        *,
        shard_sizes: Sequence[int] | None = None,
        **options: Any,
    ) -> _Layer:
        """Copies this rank's share of `linear`, which is left as it is.

        The split is as even as can be, unless `shard_sizes` gives every rank's size. `options` go to the constructor.
        """
        check_plain(linear, nn.Linear, "linear")
        tp = group_info(group)
        total = linear.weight.shape[cls._split_dim]
        sizes = split_evenly(total, tp.size) if shard_sizes is None else list(shard_sizes)
        if len(sizes) != tp.size or sum(sizes) != total or min(sizes) < 0:
            raise ValueError(f"shard_sizes is {sizes}, but must be {tp.size} sizes that add up to {total}")
        spans, take = [span_of(sizes, tp.rank)], Reader().take
        bias = None if linear.bias is None else take(linear.bias, spans if cls._split_dim == 0 else None)
        return cls(take(linear.weight, spans, cls._split_dim), bias, tp, shard_sizes=sizes, **options)

    def _rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `x` and `w` of a matmul."""
        weight = self.weight
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"{type(self).__name__}: x is {list(x.shape)}, but on rank {self._tp.rank} "
                f"its last dimension must be {weight.shape[1]}"
            )
        if x.dtype != weight.dtype and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type):
            x = x.to(self._like.dtype)
        return x.flatten(0, -2) if x.dim() > 1 else x[None], weight.t()

    def _local_mm(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._config.quantization:
            return _ops.quantize_mm(*self._rows(x), bias, self.weight_scale)
        return _ops.local_mm(*self._rows(x), bias)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The `x`, `w` and keywords of a fused op."""
        rows, w = self._rows(x)
        if not self._config.quantization:
            return rows, w, self._routing() if self.bias is None else {"bias": self.bias, **self._routing()}
        values, scale = _ops.quantize(rows)
        return values, w, self._int8_keywords(scale, rows.dtype) | self._routing()

    def _int8_keywords(self, x_scale: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        return {"bias": self.bias, "x_scale": x_scale, "w_scale": self.weight_scale, "out_dtype": dtype}

    def _routing(self) -> dict[str, Any]:
        return {"shard_sizes": self.shard_sizes, "fusion": self._config.fusion, "comm_mode": self._config.comm_mode}

    def _planned_mm(self, op: str, rows: int, **keywords: Any) -> PlannedCall:
        if self.weight_scale is not None:
            keywords |= self._int8_keywords(blank(self.weight_scale, rows, 1)[:, 0], self._like.dtype)
        x = blank(self.weight, rows, self.weight.shape[1])
        return PlannedCall(op, x, self.weight.t(), keywords | self._routing())

    def extra_repr(self) -> str:
        shape, tp = list(self.weight.shape), self._tp
        return f"weight={shape}, bias={self.bias is not None}, rank {tp.rank} of {tp.size}"


class ColumnParallelLinear(ParallelLinear):
    """A linear layer of which each rank computes some output features.

    Args:
        weight: This rank's rows of the `[out_features, in_features]` weight. It is not copied, unless to quantise.
        bias: This rank's part of the bias.
        group: A process group or 1-D device mesh; the default is the world.
        shard_sizes: Every rank's number of output features. Give it when they differ.
        gather_output: Return all output features, not only this rank's.
        config: The default is `Config.from_env()`.
    """

    _split_dim = 0

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        group: GroupLike | GroupInfo = None,
        *,
        shard_sizes: Sequence[int] | None = None,
        gather_output: bool = False,
        config: Config | None = None,
    ) -> None:
        super().__init__(weight, bias, group, shard_sizes, config)
        self.gather_output = gather_output

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` is whole, or this rank's `[local_tokens, in_features]` if `ctx` is enabled. The result has all tokens."""
        return self._run(x, ctx)

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp = self._tp
        if self._shards_tokens(ctx):
            rows, w, keywords = self._operands(x)
            check_sharded(rows, ctx)
            y = _ops.all_gather_mm(rows, w, tp.name, num_tokens=ctx.num_tokens, group_size=tp.size, **keywords)
            shape = ctx.shape
        else:
            y, shape = self._local_mm(x, self.bias), x.shape[:-1]
        if self.gather_output:
            y = _ops.join_shards(y, 1, self.shard_sizes or [y.shape[1]] * tp.size, tp)
        return y.view(*shape, y.shape[1])

    def _communicates(self, ctx: FC1Context | None) -> bool:
        return self.gather_output or (isinstance(ctx, FC1Context) and ctx.enabled)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        if self.gather_output:
            return PlannedCall("all_gather", blank(self.weight, 1, 1), None, {"num_tokens": self._tp.size})
        return self._planned_mm("all_gather_mm", ctx.local_tokens, num_tokens=ctx.num_tokens) if ctx.enabled else None


class RowParallelLinear(ParallelLinear):
    """A linear layer of which each rank multiplies some input features; the ranks' results are summed.

    Args:
        weight: This rank's columns of the `[out_features, in_features]` weight. It is not copied, unless to quantise.
        bias: The whole bias, on every rank.
        group: A process group or 1-D device mesh; the default is the world.
        shard_sizes: Every rank's number of input features. Give it when they differ.
        reduce: If false, return this rank's partial result, for the caller to sum. Rank 0's includes the bias.
        config: The default is `Config.from_env()`. Its `fusion` says whether the matmul and the sum are one op.
    """

    _split_dim = 1

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        group: GroupLike | GroupInfo = None,
        *,
        shard_sizes: Sequence[int] | None = None,
        reduce: bool = True,
        config: Config | None = None,
    ) -> None:
        super().__init__(weight, bias, group, shard_sizes, config)
        if not isinstance(reduce, bool):
            raise TypeError(f"reduce is {reduce!r}, but must be True or False; the FC1 context picks the collective")
        self.reduce = reduce

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` has all tokens. The result is whole, or this rank's `[local_tokens, features]` if `ctx` is enabled."""
        return self._run(x, ctx)

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp = self._tp
        if not self.reduce:
            y = self._local_mm(x, self.bias if tp.rank == 0 else None)
        elif self._shards_tokens(ctx):
            rows, w, keywords = self._operands(x)
            if rows.shape[0] != ctx.num_tokens:
                raise ValueError(f"x is {list(x.shape)}, but the FC1 context is for tokens of shape {list(ctx.shape)}")
            return _ops.mm_reduce_scatter(rows, w, tp.name, tp.size, align=ctx.align, **keywords)
        else:
            rows, w, keywords = self._operands(x)
            y = _ops.mm_all_reduce(rows, w, tp.name, group_size=tp.size, **keywords)
        return y.view(*x.shape[:-1], y.shape[1])

    def _communicates(self, ctx: FC1Context | None) -> bool:
        return self.reduce

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        if not self.reduce:
            return None
        op = "mm_reduce_scatter" if ctx.enabled else "mm_all_reduce"
        return self._planned_mm(op, ctx.num_tokens, align=ctx.align)

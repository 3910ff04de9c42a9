"""Linear layers split by output (column-parallel) or by input (row-parallel)."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flashcomm import _ops
from flashcomm._group import GroupInfo, GroupLike, group_info
from flashcomm.config import Config
from flashcomm.context import FC1Context, check_sharded
from flashcomm.layers.base import PlannedCall, check_plain, placeholder
from flashcomm.layers.lazy_slice import as_loadable
from flashcomm.layers.loadable import Device, LoadableLayer, check_sizes, meta_tensor
from flashcomm.layers.partition import Partition, Split, features, spans_of
from flashcomm.layers.reader import Reader
from flashcomm.quantization import PACKED, Held, KeepsScales, Shard
from flashcomm.quantization.scheme import frozen

_PIECES, _MIN_PIECE = 32, 1 << 17  # how a large gathered output is cut, and the fewest elements in a piece
_Layer = TypeVar("_Layer", bound="ParallelLinear")


Parts = Mapping[Hashable, Split]  # the output features of each matrix that a column-parallel layer merges


def numbered_parts(output_sizes: Sequence[int], partition: Partition) -> Parts:
    if not isinstance(output_sizes, Sequence) or not output_sizes:
        raise ValueError(f"output_sizes is {output_sizes!r}, but must list the size of each part")
    check_sizes(**{f"output_sizes[{index}]": size for index, size in enumerate(output_sizes)})
    return {index: partition.features(size) for index, size in enumerate(output_sizes)}


def _column_layout(in_features: int, parts: Parts) -> tuple[dict[Hashable, Shard], list[int]]:
    """This rank's shard of each part, and every rank's number of output features."""
    shards = {key: Shard((part.total, in_features), part.own, range(in_features)) for key, part in parts.items()}
    return shards, [sum(sizes) for sizes in zip(*(part.sizes for part in parts.values()), strict=True)]


def _row_layout(
    in_features: int, out_features: int, shard_sizes: Sequence[int] | None, partition: Partition
) -> tuple[Shard, list[int]]:
    """This rank's shard, and every rank's number of input features."""
    split = partition.features(in_features, shard_sizes)
    return Shard((out_features, in_features), range(out_features), split.own), split.sizes


def _as_autocast_takes(y: Tensor) -> Tensor:
    """Under autocast to one 16-bit type, ops such as `cat` refuse the other, and `nn.Linear` never returns it."""
    if y.dtype is not torch.float32 and torch.is_autocast_enabled(kind := "cpu" if y.is_cpu else y.device.type):
        return y.to(torch.get_autocast_dtype(kind))
    return y


class ParallelLinear(LoadableLayer, KeepsScales):
    weight: Tensor
    in_features: int  # this rank's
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
        self._scheme.hold(weight).give_to(self)
        self.bias = None if bias is None else frozen(bias)
        self.shard_sizes = None if shard_sizes is None else list(shard_sizes)
        if bias is not None:
            self._tensor_names += ("bias",)

    @classmethod
    def _holding(cls: "type[_Layer]", held: Held, like: Tensor, tp: GroupInfo, **options: Any) -> "_Layer":
        """A layer over tensors that are quantised already, for activations of the type and device of `like`."""
        layer = cls(meta_tensor(len(held.tensors["weight"]), held.in_features, dtype=like.dtype), None, tp, **options)
        layer._keep_dtype_of(like)
        held.give_to(layer)
        return layer

    def _destination(self, name: str, shard_id: Hashable) -> tuple[Tensor, int]:
        parts = spans_of([len(shard.rows) for shard in self._shards.values()])
        return getattr(self, name), parts[list(self._shards).index(shard_id)].start

    def _rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `x` and `w` of a matmul."""
        weight = self.weight
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__}: x is {list(x.shape)}, but on rank {self._tp.rank} "
                f"its last dimension must be {self.in_features}"
            )
        if x.dtype != weight.dtype and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type):
            x = x.to(self._like.dtype)
        return x.flatten(0, -2) if x.dim() > 1 else x[None], weight.t()

    def _local_mm(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows, w = self._rows(x)
        return self._scheme.matmul(self, rows, w, bias)

    def _fused_mm(self, op: Callable[..., Tensor], rows: Tensor, w: Tensor, *args: Any, **keywords: Any) -> Tensor:
        values, scale = self._scheme.quantize_input(rows, self)
        y = op(values, w, self._tp.name, *args, **keywords, **self._keywords(scale, rows.dtype))
        return y if y.dtype == rows.dtype else y.to(rows.dtype)

    def _keywords(self, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        config, bias = self._config, self.bias
        keywords = self._scheme.op_keywords(self, x_scale, dtype)
        keywords.update(shard_sizes=self.shard_sizes, fusion=config.fusion, comm_mode=config.comm_mode)
        if bias is not None:
            keywords.setdefault("bias", bias)
        return keywords

    def _planned_mm(self, op: str, rows: int, **keywords: Any) -> PlannedCall:
        if not self._scheme.has_fused_ops:
            cols = self.in_features if op == "all_gather_mm" else len(self.weight)
            plain = op.removeprefix("mm_").removesuffix("_mm")
            return PlannedCall(plain, placeholder(self._like, rows, cols), None, keywords)
        like = self._like if self._scheme is PACKED else self.weight
        x, x_scale = placeholder(like, rows, self.in_features), placeholder(self._like.float(), rows, 1)
        return PlannedCall(op, x, self.weight.t(), keywords | self._keywords(x_scale[:, 0], self._like.dtype))

    def extra_repr(self) -> str:
        shape, tp = [len(self.weight), self.in_features], self._tp
        return f"weight={shape}, bias={self.bias is not None}, rank {tp.rank} of {tp.size}"


class ColumnLinear(ParallelLinear):
    """What the column-parallel layers share. They differ only in how they are built."""

    _split_dim = 0
    gather_output = False

    def _init_from_parts(
        self,
        in_features: int,
        parts: Parts,
        tp: GroupInfo,
        bias: bool,
        dtype: torch.dtype | None,
        device: Device,
        config: Config | None,
    ) -> None:
        """Constructs a layer that is yet to be loaded."""
        shards, sizes = _column_layout(in_features, parts)
        weight = meta_tensor(sizes[tp.rank], in_features, dtype=dtype)
        ParallelLinear.__init__(
            self, weight, meta_tensor(len(weight), dtype=dtype) if bias else None, tp, sizes, config
        )
        self._allocate(shards, device)

    def load_weight(self, name: str, tensor: Tensor, shard_id: Hashable = None) -> None:
        """As for any layer. With no `shard_id`, a merged layer takes a tensor that holds all its parts, in order."""
        if shard_id is not None or None in self._shards or not self._shards:
            return super().load_weight(name, tensor, shard_id)
        tensor, sizes = as_loadable(name, tensor), [shard.whole[0] for shard in self._shards.values()]
        if tensor.numel() != 1 and tensor.shape[0] != sum(sizes):
            raise ValueError(
                f"{type(self).__name__} cannot load '{name}': it is {list(tensor.shape)}, but all the parts together "
                f"have {sum(sizes)} rows; for one part, give a shard_id among {list(self._shards)}"
            )
        pieces = [tensor] * len(sizes) if tensor.numel() == 1 else tensor.split(sizes)  # one scale may serve all
        for part, piece in zip(self._shards, pieces, strict=True):
            super().load_weight(name, piece, part)

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` is whole, or this rank's `[local_tokens, in_features]` if `ctx` is enabled. The result has all tokens."""
        return self._run(x, ctx)

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp = self._tp
        if self._shards_tokens(ctx):
            rows, w = self._rows(x)
            check_sharded(rows, ctx)
            sizes = {"num_tokens": ctx.num_tokens, "group_size": tp.size}
            if self._scheme.has_fused_ops:
                y = self._fused_mm(_ops.all_gather_mm, rows, w, **sizes)
            else:
                y = self._local_mm(_ops.all_gather(rows, tp.name, **sizes), self.bias)
            shape = ctx.shape
        elif self._gathers_in_pieces(x):
            return self._gather_pieces(x)
        else:
            y, shape = self._local_mm(x, self.bias), x.shape[:-1]
        y = _as_autocast_takes(y)
        if self.gather_output:
            y = _ops.join_shards(y, 1, self.shard_sizes or [y.shape[1]] * tp.size, tp)
        return y.view(*shape, y.shape[1])

    def _gathers_in_pieces(self, x: Tensor) -> bool:
        if not self.gather_output or not self.weight.is_floating_point() or torch.compiler.is_compiling():
            return False
        if x.requires_grad and torch.is_grad_enabled():
            return False
        width = sum(self.shard_sizes) if self.shard_sizes else len(self.weight) * self._tp.size
        return math.prod(x.shape[:-1]) * width >= _PIECES * _MIN_PIECE

    def _gather_pieces(self, x: Tensor) -> Tensor:
        """A large whole output, such as a prefill's logits, some features at a time: it is never held twice."""
        tp, bias, (rows, w) = self._tp, self.bias, self._rows(x)
        sizes = self.shard_sizes or [w.shape[1]] * tp.size
        out, step = rows.new_empty(len(rows), sum(sizes)), -(-max(sizes) // _PIECES)
        for start in range(0, max(sizes), step):
            piece = slice(start, start + step)
            own = _ops.local_mm(rows, w[:, piece], None if bias is None else bias[piece])
            gathered = _ops.stack_ranks(own if own.shape[1] == step else pad(own, (0, step - own.shape[1])), tp)
            for columns, theirs in zip(out.split(sizes, 1), gathered, strict=True):
                columns[:, piece] = theirs[:, : columns[:, piece].shape[1]]
        return out.view(*x.shape[:-1], -1)

    def _communicates(self, ctx: FC1Context | None) -> bool:
        return self.gather_output or (isinstance(ctx, FC1Context) and ctx.enabled)

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        if self.gather_output:
            return PlannedCall("all_gather", placeholder(self.weight, 1, 1), None, {"num_tokens": self._tp.size})
        return self._planned_mm("all_gather_mm", ctx.local_tokens, num_tokens=ctx.num_tokens) if ctx.enabled else None


class ColumnParallelLinear(ColumnLinear):
    """A linear layer of which each rank computes some output features.

    Args:
        weight: This rank's rows of the `[out_features, in_features]` weight. It is not copied, unless to quantise.
        bias: This rank's part of the bias.
        group: A process group or 1-D device mesh; the default is the world.
        shard_sizes: Every rank's number of output features. Give it when they differ.
        gather_output: Return all output features, not only this rank's.
        config: The default is `Config.from_env()`.
    """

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

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        group: GroupLike = None,
        *,
        shard_sizes: Sequence[int] | None = None,
        output_sizes: Sequence[int] | None = None,
        **options: Any,
    ) -> "ColumnParallelLinear":
        """Copies this rank's share of `linear`, which is left as it is. `options` go to the constructor.

        All ranks must call it together. If their `linear`s differ, the layer refuses to run until it is loaded.

        The split follows `Config.shares`, unless `shard_sizes` gives every rank's size. If `linear` merges several
        projections, such as a gate and an up, `output_sizes` gives their sizes, and each rank gets its share of each.
        """
        check_plain(linear, nn.Linear, "linear")
        tp, (total, in_features) = group_info(group), linear.weight.shape
        partition = Partition.of(tp, options.get("config"))
        if output_sizes is None:
            parts: Parts = {None: partition.features(total, shard_sizes)}
        elif shard_sizes is not None or options.get("gather_output"):
            raise ValueError("output_sizes interleaves the parts by rank, so it excludes shard_sizes and gather_output")
        else:
            parts = numbered_parts(output_sizes, partition)
            if sum(output_sizes) != total:
                raise ValueError(f"output_sizes is {list(output_sizes)}, but must add up to {total}")
        shards, sizes = _column_layout(in_features, parts)
        wholes = spans_of([part.total for part in parts.values()])
        spans = [features(part.own, offset=whole.start) for part, whole in zip(parts.values(), wholes, strict=True)]
        bias = None if linear.bias is None else Reader().take(linear.bias, spans)
        weight = Reader().for_layer(options.get("config")).take(linear.weight, spans)
        layer = cls(weight, bias, tp, shard_sizes=sizes, **options)
        layer._hold(shards)
        layer._compare_source(linear)
        return layer

    @classmethod
    def from_sizes(
        cls,
        in_features: int,
        out_features: int,
        group: GroupLike = None,
        *,
        bias: bool = False,
        shard_sizes: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        **options: Any,
    ) -> "ColumnParallelLinear":
        """A layer of these whole sizes, to be filled by `load_weight`. `options` go to the constructor."""
        check_sizes(in_features=in_features, out_features=out_features)
        tp = group_info(group)
        split = Partition.of(tp, options.get("config")).features(out_features, shard_sizes)
        shards, sizes = _column_layout(in_features, {None: split})
        weight = meta_tensor(sizes[tp.rank], in_features, dtype=dtype)
        layer = cls(weight, meta_tensor(len(weight), dtype=dtype) if bias else None, tp, shard_sizes=sizes, **options)
        layer._allocate(shards, device)
        return layer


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

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, group: GroupLike = None, *, shard_sizes: Sequence[int] | None = None, **options: Any
    ) -> "RowParallelLinear":
        """Copies this rank's share of `linear`, which is left as it is. `options` go to the constructor.

        All ranks must call it together. If their `linear`s differ, the layer refuses to run until it is loaded.

        The split follows `Config.shares`, unless `shard_sizes` gives every rank's size.
        """
        check_plain(linear, nn.Linear, "linear")
        tp, (out_features, in_features) = group_info(group), linear.weight.shape
        shard, sizes = _row_layout(in_features, out_features, shard_sizes, Partition.of(tp, options.get("config")))
        bias = None if linear.bias is None else Reader().take(linear.bias)
        reader = Reader().for_layer(options.get("config"))
        layer = cls(reader.take(linear.weight, [shard.cols], dim=1), bias, tp, shard_sizes=sizes, **options)
        layer._hold({None: shard})
        layer._compare_source(linear)
        return layer

    @classmethod
    def from_sizes(
        cls,
        in_features: int,
        out_features: int,
        group: GroupLike = None,
        *,
        bias: bool = False,
        shard_sizes: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        **options: Any,
    ) -> "RowParallelLinear":
        """A layer of these whole sizes, to be filled by `load_weight`. `options` go to the constructor."""
        check_sizes(in_features=in_features, out_features=out_features)
        tp = group_info(group)
        shard, sizes = _row_layout(in_features, out_features, shard_sizes, Partition.of(tp, options.get("config")))
        weight = meta_tensor(out_features, sizes[tp.rank], dtype=dtype)
        layer = cls(weight, meta_tensor(out_features, dtype=dtype) if bias else None, tp, shard_sizes=sizes, **options)
        layer._allocate({None: shard}, device)
        return layer

    def forward(self, x: Tensor, ctx: FC1Context | None = None) -> Tensor:
        """`x` has all tokens. The result is whole, or this rank's `[local_tokens, features]` if `ctx` is enabled."""
        return self._run(x, ctx)

    def forward_with_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, ctx: FC1Context | None = None, *, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`ops.add_rms_norm(self(x, ctx), residual, weight, eps=eps)`, as one `mm_all_reduce_norm` where it can be.

        Returns the normed residual stream and the stream itself. Like `residual`, both are whole, or this rank's
        `[local_tokens, features]` if `ctx` is enabled; then each rank norms only its own rows.
        """
        if not self.reduce:
            raise ValueError("a norm needs the ranks' sum, but this RowParallelLinear has reduce=False")
        hooked = self._forward_hooks or self._forward_pre_hooks or type(self).forward is not RowParallelLinear.forward
        is_apart = self._scheme.needs_exact_wire or not self._scheme.has_fused_ops
        if hooked or is_apart or (isinstance(ctx, FC1Context) and ctx.enabled):
            return _ops.add_rms_norm(self(x, ctx), residual, weight, eps=eps)
        return self._run(x, None, partial(self._sum_into_norm, residual, weight, eps))

    def _sum_into_norm(self, residual: Tensor, weight: Tensor, eps: float, x: Tensor, ctx: None) -> Any:
        tp, (rows, w) = self._tp, self._rows(x)
        if not isinstance(residual, Tensor) or residual.shape != (shape := (*x.shape[:-1], w.shape[1])):
            given = list(residual.shape) if isinstance(residual, Tensor) else residual
            raise ValueError(f"RowParallelLinear: residual is {given}, but must be {[*x.shape[:-1], w.shape[1]]}")
        values, scale = self._scheme.quantize_input(rows, self)
        stream, keywords = residual.reshape(rows.shape[0], w.shape[1]), self._keywords(scale, rows.dtype)
        results = _ops.mm_all_reduce_norm(values, w, stream, weight, tp.name, eps=eps, group_size=tp.size, **keywords)
        return tuple(result.view(shape) for result in results)

    def _keywords(self, x_scale: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        keywords = super()._keywords(x_scale, dtype)
        keywords["wire"] = "exact" if self._scheme.needs_exact_wire else self._config.wire
        return keywords

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        tp = self._tp
        if not self.reduce:
            y = self._partial(x)
        elif self._shards_tokens(ctx):
            rows, w = self._rows(x)
            if rows.shape[0] != ctx.num_tokens:
                raise ValueError(f"x is {list(x.shape)}, but the FC1 context is for tokens of shape {list(ctx.shape)}")
            if not self._scheme.has_fused_ops:
                return _ops.reduce_scatter(self._partial(x), tp.name, tp.size, align=ctx.align, wire=self._config.wire)
            return self._fused_mm(_ops.mm_reduce_scatter, rows, w, tp.size, align=ctx.align)
        elif not self._scheme.has_fused_ops:
            y = _ops.all_reduce(self._partial(x), tp.name, group_size=tp.size, wire=self._config.wire)
        else:
            y = self._fused_mm(_ops.mm_all_reduce, *self._rows(x), group_size=tp.size)
        return y.view(*x.shape[:-1], y.shape[1])

    def _partial(self, x: Tensor) -> Tensor:
        return self._local_mm(x, self.bias if self._tp.rank == 0 else None)

    def _communicates(self, ctx: FC1Context | None) -> bool:
        return self.reduce

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        if not self.reduce:
            return None
        op = "mm_reduce_scatter" if ctx.enabled else "mm_all_reduce"
        return self._planned_mm(op, ctx.num_tokens, align=ctx.align)

"""What the parallel layers have in common."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from flashcomm import _faults, _ops
from flashcomm._group import GroupInfo, GroupLike, group_info
from flashcomm.config import Config, config_or_default
from flashcomm.context import FC1Context
from flashcomm.layers.partition import Partition
from flashcomm.layers.state import bind_state_to_rank, check_quantized_alike


def check_plain(module: nn.Module, expected: type[nn.Module], name: str) -> None:
    """Refuses a module whose weights do not tell all that it computes, since only the weights are sharded."""
    if type(module) is not expected:
        kind = f"{type(module).__module__}.{type(module).__qualname__}"
        raise ValueError(
            f"{name} is a {kind}, not a plain {expected.__name__}, and flashcomm would skip what it adds; "
            "merge adapters into the weights first"
        )
    check_unhooked(module, name)


def check_unhooked(module: nn.Module, name: str) -> None:
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise ValueError(f"{name} has a forward hook or a patched forward, which flashcomm would skip; remove it first")


def from_first_rank(tensors: Sequence[Tensor | None], tp: GroupInfo) -> list[Any]:
    """Rank 0's `tensors`, which all have one length, for what a CPU's rounding must not decide on each rank by itself.

    Collective on the CPU. A group's accelerators are alike, so each keeps its own.
    """
    first = next(each for each in tensors if each is not None)
    return _ops.gather_together(tensors, tp, first.shape[0]) if first.is_cpu and tp.size > 1 else list(tensors)


def sum_type(like: Tensor) -> torch.dtype:
    """The type of partial results. In 16 bits they might overflow, or cancel and leave only their rounding."""
    return torch.float32 if like.is_cpu else like.dtype


class PlannedCall(NamedTuple):
    """The op that a layer would call, for `explain`."""

    op: str
    x: Tensor
    w: Tensor | None
    keywords: dict[str, Any]


def placeholder(like: Tensor, rows: int, cols: int) -> Tensor:
    """A tensor of an activation's shape and type that takes no memory."""
    return like.new_empty(1, 1).expand(rows, cols)


def planned_sum(like: Tensor, cols: int, ctx: FC1Context, wire: str = "exact") -> PlannedCall:
    """The plain collective that sums partial results of `cols` columns."""
    op = "reduce_scatter" if ctx.enabled else "all_reduce"
    return PlannedCall(op, placeholder(like, ctx.num_tokens, cols), None, {"align": ctx.align, "wire": wire})


class ParallelLayer(nn.Module):
    """A layer that holds one rank's share of its weights."""

    _like: Tensor
    _flashcomm_partition: Partition

    def __init__(self, group: GroupLike | GroupInfo, config: Config | None) -> None:
        super().__init__()
        self._tp = group_info(group)
        self._config = config_or_default(config)
        self._missing: set[tuple[str, Hashable]] = set()  # the names and shard ids of tensors yet to be loaded
        bind_state_to_rank(self, Partition.of(self._tp, self._config))

    def _run(self, x: Tensor, ctx: FC1Context | None, compute: Callable[..., Any] | None = None) -> Any:
        """`compute`, by default `_compute`, with any error made known to the other ranks."""
        try:
            if self._missing:
                raise RuntimeError(self._not_loaded())
            return self._compute(x, ctx) if compute is None else compute(x, ctx)
        except BaseException:
            _faults.skip_call(self._tp.name, self._like.device, self._communicates(ctx))
            raise

    def _compute(self, x: Tensor, ctx: FC1Context | None) -> Tensor:
        raise NotImplementedError

    def _communicates(self, ctx: FC1Context | None) -> bool:
        return True

    def _not_loaded(self) -> str:
        raise NotImplementedError

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        check_quantized_alike(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _keep_dtype_of(self, weight: Tensor) -> None:
        """Notes the activations' type, which an int8 weight no longer tells, in a tensor that follows `.to()`."""
        self.register_buffer("_like", weight.new_empty(0).detach(), persistent=False)

    def _shards_tokens(self, ctx: FC1Context | None) -> TypeGuard[FC1Context]:
        if ctx is None or not ctx.enabled:
            return False
        if ctx.group_name != self._tp.name:
            raise ValueError(
                f"the FC1 context is for group '{ctx.group_name}', but this layer for group '{self._tp.name}'"
            )
        return True

    def _planned_call(self, ctx: FC1Context) -> PlannedCall | None:
        raise NotImplementedError

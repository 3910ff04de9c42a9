"""FlashComm1: whether one forward pass shards its activations by token, and the helpers that do so."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashcomm import _faults, _ops
from flashcomm._group import GroupInfo, GroupLike, constant_when_traced, group_info
from flashcomm._native import _C
from flashcomm.config import Config, config_or_default


class FC1Context(NamedTuple):
    """How one forward pass lays out its tokens. Make it with `build_context`, and read it by field name.

    When it is not enabled nothing is padded or sharded, and the three counts are equal.
    """

    enabled: bool
    reason: str  # why it is, or is not, enabled
    group_name: str
    rank: int
    size: int
    align: int
    shape: tuple[int, ...]  # the leading shape of a whole activation, such as (batch, length)
    num_tokens: int
    padded_tokens: int
    local_tokens: int  # the rows of a sharded activation, pad rows included
    pad_size: int


def build_context(
    tokens: int | Sequence[int],
    group: GroupLike | GroupInfo = None,
    *,
    is_prefill: bool = True,
    dp_size: int = 1,
    cp_size: int = 1,
    config: Config | None = None,
    device: torch.device | str | None = None,
) -> FC1Context:
    """Decides whether a forward pass uses FC1. It talks to no other rank, so all must pass the same values.

    A tuned profile, and whether the ranks share memory, count from the time when
    the group is set up, by `warmup` or by its first op.

    Args:
        tokens: A token count, or a leading shape such as `(batch, length)`.
        group: A process group or 1-D device mesh; the default is the world.
        is_prefill: False for a decode step.
        dp_size: The engine's data-parallel size, on which no rule depends.
        cp_size: The engine's context-parallel size.
        config: The default is `Config.from_env()`.
        device: Where the activations are, if that is not the device of the group's back end.
    """
    tp, config = group_info(group), config_or_default(config)
    shape: tuple[Any, ...] = tuple(tokens) if isinstance(tokens, (tuple, list, torch.Size)) else (tokens,)
    if not shape or not all(isinstance(n, (int, torch.SymInt)) and not isinstance(n, bool) for n in shape):
        raise TypeError(f"tokens must be a count or a leading shape such as (batch, length), not {tokens!r}")
    if any(n < 0 for n in shape):
        raise ValueError(f"tokens is {tokens}, but a count cannot be negative")
    if dp_size < 1 or cp_size < 1:
        raise ValueError(f"dp_size is {dp_size} and cp_size is {cp_size}, but both must be 1 or more")

    count = math.prod(shape)
    device_type = tp.device_type if device is None else torch.device(device).type
    # A compiler may have made these symbols. `index` ties its graph to their values, which the rule needs.
    min_tokens = None if config.fc1_min_tokens is None else operator.index(config.fc1_min_tokens)
    is_prefill = True if is_prefill else False  # noqa: SIM210  (so does a branch, but not `bool`)
    traits = config.fc1, min_tokens, is_prefill, operator.index(cp_size) > 1
    default_align, ranges = _rule(tp.name, operator.index(tp.size), device_type, *traits)
    _, enabled, reason = ranges[0]
    for later in ranges[1:]:
        if count >= later[0]:
            _, enabled, reason = later
    align = config.align or default_align
    local = padded = count
    if enabled:
        unit = tp.size * align
        local = (count + unit - 1) // unit * align
        padded = local * tp.size
    return FC1Context(enabled, reason, tp.name, tp.rank, tp.size, align, shape, count, padded, local, padded - count)


@constant_when_traced
def _rule(*arguments: Any) -> tuple[int, tuple[tuple[int, bool, str], ...]]:
    """The default alignment, and the token counts from which each decision holds; see csrc/common/fc1_rule.h."""
    default_align, ranges = _C.fc1_rule(*arguments)
    return default_align, tuple(ranges)


def default_min_tokens(device_type: str) -> int:
    """Where `auto` starts FC1 without a profile."""
    return _C.default_fc1_min_tokens(device_type)


class Thresholds(NamedTuple):
    """What `auto` knows of a group; see csrc/common/tuning.h."""

    fc1: int
    overlap: int
    reach: int
    crosses_links: bool


def thresholds_for(group_name: str, device_type: str) -> Thresholds:
    return Thresholds(*_thresholds(group_name, device_type))


@constant_when_traced
def _thresholds(group_name: str, device_type: str) -> tuple[int, int, int, bool]:
    return _C.thresholds(group_name, device_type)


def pad_sequence(x: Tensor, ctx: FC1Context) -> Tensor:
    """A whole activation as `[padded_tokens, ...]`, with zero pad rows. If `ctx` is not enabled, `x` itself."""
    return _take_rows(token_rows(x, ctx), 0, ctx.padded_tokens) if ctx.enabled else x


def shard_sequence(x: Tensor, ctx: FC1Context) -> Tensor:
    """This rank's `[local_tokens, ...]` of a whole activation, with zero pad rows: a view, if it needs none.

    No data travels. If `ctx` is not enabled, `x` itself.
    """
    return _take_rows(token_rows(x, ctx), ctx.rank * ctx.local_tokens, ctx.local_tokens) if ctx.enabled else x


def gather_sequence(x: Tensor, ctx: FC1Context) -> Tensor:
    """The whole activation, `[*ctx.shape, ...]`, from every rank's shard. If `ctx` is not enabled, `x` itself."""
    if not ctx.enabled:
        return x
    try:
        check_sharded(x, ctx)
    except Exception:
        _faults.skip_call(ctx.group_name, getattr(x, "device", "cpu"))
        raise
    rows = _ops.all_gather(x, ctx.group_name, num_tokens=ctx.num_tokens, group_size=ctx.size)
    return rows.view(*ctx.shape, *x.shape[1:])


def token_rows(x: Tensor, ctx: FC1Context) -> Tensor:
    """A whole activation with one row for each token."""
    if x.shape[: len(ctx.shape)] == ctx.shape:
        return x.flatten(0, len(ctx.shape) - 1)
    if x.dim() > 0 and x.shape[0] == ctx.num_tokens:
        return x
    if x.dim() > 2 and math.prod(x.shape[:-1]) == ctx.num_tokens:
        return x.flatten(0, -2)
    raise ValueError(f"x is {list(x.shape)}, but the FC1 context is for tokens of shape {list(ctx.shape)}")


def check_sharded(x: Tensor, ctx: FC1Context) -> None:
    if x.dim() == 0 or x.shape[0] != ctx.local_tokens:
        raise ValueError(
            f"x is {list(x.shape)}, but under this FC1 context each rank holds {ctx.local_tokens} rows; "
            "pass what shard_sequence or a row-parallel layer returned"
        )


def _take_rows(x: Tensor, start: int, count: int) -> Tensor:
    """`count` rows from `start` on; those past the end of `x` are zero."""
    if torch.compiler.is_compiling() and x.shape[0] > 0:
        # A slice would tie the graph to whether this rank's rows are all real, partly real or all padding.
        rows = torch.arange(count, device=x.device) + start
        is_pad = (rows >= x.shape[0]).view(-1, *[1] * (x.dim() - 1))
        return x[rows.clamp(max=x.shape[0] - 1)].masked_fill(is_pad, 0)
    real = x[start : start + count]
    return pad(real, [0, 0] * (x.dim() - 1) + [0, count - real.shape[0]]) if real.shape[0] < count else real

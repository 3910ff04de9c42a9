"""Chooses each rank's share of a model by its speed and its free memory, and refuses a model that cannot fit."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.ranks import capacity
from flashcomm.ranks.capacity import Room, show_bytes

_ALIKE = 1.15  # ranks whose speeds are within this ratio count as equally fast
_FOR_WEIGHTS = 0.85  # of a host's free memory, if that is enough; the cache and activations need the rest
_STEPS, _TRIES = 120, 5  # the largest share; and how often to deal, since heads and blocks make a share's size uneven


class Hosts(NamedTuple):
    """What the ranks of a CPU group have told each other."""

    rooms: list[Room]  # by rank
    are_several: bool

    @classmethod
    def of(cls, tp: GroupInfo) -> "Hosts":
        """Collective."""
        rows = _of_all_ranks([capacity.host_id(), *capacity.room()], tp)
        return cls([Room(*row[1:]) for row in rows], len({row[0] for row in rows}) > 1)

    def deal_by_measure(self, config: Config) -> bool:
        return config.shares == "auto" or (config.shares is None and self.are_several)

    def pools(self) -> list[list[int]]:
        """The ranks that draw on each memory."""
        pools = dict.fromkeys(room.pool for room in self.rooms)
        return [[rank for rank, room in enumerate(self.rooms) if room.pool == pool] for pool in pools]

    def free(self, ranks: Sequence[int], with_swap: bool = False) -> int:
        return min(self.rooms[rank].free + self.rooms[rank].swap * with_swap for rank in ranks)


def by_speed(config: Config, tp: GroupInfo, hosts: Hosts) -> Config:
    """Collective. The config with shares in proportion to the ranks' speeds, if it leaves them to be measured."""
    if not hosts.deal_by_measure(config) or tp.size == 1:
        return config
    speeds = [0] * tp.size
    for _ in range(2):  # a difference must show twice
        measured = _of_all_ranks([int(capacity.read_speed(min(room.free for room in hosts.rooms)))], tp)
        speeds = [max(before, now) for before, (now,) in zip(speeds, measured, strict=True)]
        if max(speeds) <= _ALIKE * min(speeds):
            break
    return with_shares(config, level(speeds))


def level(speeds: Sequence[float]) -> list[float]:
    """Gives ranks of about one speed exactly that speed."""
    levels: dict[float, float] = {}
    while rest := [speed for speed in speeds if speed not in levels]:
        alike = [speed for speed in rest if speed * _ALIKE >= max(rest)]
        levels |= dict.fromkeys(alike, sum(alike) / len(alike))
    return [levels[speed] for speed in speeds]


def with_shares(config: Config, shares: Sequence[float]) -> Config:
    return dataclasses.replace(config, shares=[max(round(_STEPS * share / max(shares)), 1) for share in shares])


def within_memory(
    config: Config, may_deal: bool, tp: GroupInfo, hosts: Hosts, at_most: int, need: Callable[[Config], int]
) -> Config:
    """Collective. The config, with other shares if they must and may change for the weights to fit.

    `need` gives this rank's bytes under a config. It is slow, so it is not asked if `at_most` fit for every rank.
    """
    pools = hosts.pools()
    if all(at_most * len(ranks) <= _FOR_WEIGHTS * hosts.free(ranks) for ranks in pools):
        return config
    speeds = config.shares if isinstance(config.shares, tuple) else (1,) * tp.size
    fitting = None
    for _ in range(_TRIES):
        needs = [own for (own,) in _of_all_ranks([need(config)], tp)]
        totals = [sum(needs[rank] for rank in ranks) for ranks in pools]
        if all(total <= _FOR_WEIGHTS * hosts.free(ranks) for ranks, total in zip(pools, totals, strict=True)):
            return config
        if all(total <= hosts.free(ranks, with_swap=True) for ranks, total in zip(pools, totals, strict=True)):
            fitting = config
        shares = config.shares if isinstance(config.shares, tuple) else speeds
        limits = [0.0] * tp.size  # of each rank's part of the model
        for ranks, total in zip(pools, totals, strict=True):
            for rank in ranks:
                limits[rank] = 0.98 * _FOR_WEIGHTS * hosts.free(ranks) / total * shares[rank] / sum(shares)
        if not may_deal or (dealt := with_shares(config, deal_within(speeds, limits))) == config:
            break
        config = dealt
    if fitting:
        return fitting
    each = "; ".join(
        f"the host of rank {' and '.join(map(str, ranks))} needs {show_bytes(total)} and has "
        f"{show_bytes(hosts.free(ranks, with_swap=True))} free"
        for ranks, total in zip(pools, totals, strict=True)
    )
    advice = "add a host, or take a smaller type such as --quantization int4"
    advice += "" if may_deal or len(pools) == 1 else ", or leave the shares to auto"
    raise ValueError(f"the model's weights do not fit in memory: {each}; {advice}")


def deal_within(speeds: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Parts in proportion to `speeds`, but none above its limit. If those add up to less than 1, the limits."""
    parts, free = [max(limit, 1e-9) for limit in limits], set(range(len(speeds)))
    while free:
        left = (1 - sum(part for rank, part in enumerate(parts) if rank not in free)) / sum(speeds[r] for r in free)
        if not (full := {rank for rank in free if speeds[rank] * left > limits[rank]}):
            return [speeds[rank] * left if rank in free else part for rank, part in enumerate(parts)]
        free -= full
    return parts


def without_weights(model: Any) -> Any:
    """A copy of a model that is not yet split, with its parameters on the meta device. It shares the configs."""
    memo: dict[int, Any] = {id(each): nn.Parameter(each.to("meta"), False) for each in model.parameters()}
    memo |= {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    return copy.deepcopy(model, memo)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))


def _of_all_ranks(numbers: list[int], tp: GroupInfo) -> list[list[int]]:
    return _ops.stack_ranks(torch.tensor(numbers, device="cpu"), tp).tolist()

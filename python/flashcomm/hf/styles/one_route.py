"""Makes all ranks send a token to the same experts. Unlike CPUs may round a near tie in different ways."""

from typing import Any

from torch import Tensor, nn

from flashcomm._group import GroupInfo
from flashcomm.hf.mixins import mix_in
from flashcomm.layers.base import from_first_rank


def take_first_ranks_route(experts: nn.Module, tp: GroupInfo) -> None:
    """For experts that are given the tokens, and then their choices and weights."""
    if tp.size > 1:
        mix_in(experts, _FirstRanksRoute)._route_group = tp


def take_first_ranks_result(module: nn.Module, tp: GroupInfo) -> None:
    """For a router, or for a block that makes the choices out of our sight."""
    if tp.size > 1:
        mix_in(module, _FirstRanksResult)._route_group = tp


class _FirstRanksRoute(nn.Module):
    _route_group: GroupInfo

    def forward(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        route = from_first_rank([*args, *kwargs.values()], self._route_group)
        return super().forward(hidden_states, *route[: len(args)], **dict(zip(kwargs, route[len(args) :], strict=True)))


class _FirstRanksResult(nn.Module):
    _route_group: GroupInfo

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = super().forward(*args, **kwargs)
        if isinstance(out, tuple):
            return *from_first_rank(out[:1], self._route_group), *out[1:]
        return from_first_rank([out], self._route_group)[0] if isinstance(out, Tensor) else out

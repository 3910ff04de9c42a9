"""`model.on_ranks`, which a script may use whether or not a launcher has started it."""

import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from flashcomm._group import GroupInfo, current_device
from flashcomm._ops import stack_ranks
from flashcomm.ranks.failures import Failure, first_cause
from flashcomm.ranks.pickling import dumps


class Peers:
    """The ranks of a model of which this process is one. All make the call."""

    def __init__(self, tp: GroupInfo) -> None:
        self.tp = tp

    def on_ranks(self, model: nn.Module, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        try:
            data = dumps(own := function(model, *args))
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the peers were in a collective of the function, and now raise
                self._gather(dumps(Failure.of(error)))
            raise
        results = self._gather(data)
        if failures := {rank: result for rank, result in enumerate(results) if isinstance(result, Failure)}:
            raise first_cause(failures)
        results[self.tp.rank] = own
        return results

    def _gather(self, pickled: bytes) -> list[Any]:
        data, device = bytearray(pickled), current_device(self.tp.device_type)
        size = int(stack_ranks(torch.tensor(len(data), device=device), self.tp).max())
        rows = stack_ranks(torch.frombuffer(data.ljust(size), dtype=torch.uint8).to(device), self.tp).cpu()
        return [pickle.loads(row.numpy().tobytes()) for row in rows]


def offer_on_ranks(model: Any, ranks: Any) -> None:
    """The model must keep its class, whose other instances get no such method."""
    model._flashcomm_ranks = ranks
    type(model).on_ranks = property(lambda model: partial(_on_ranks, model, model._flashcomm_ranks))


def _on_ranks(model: nn.Module, ranks: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Calls `function(that rank's model, *args)` on every rank, and returns the results by rank."""
    if not callable(function):
        raise TypeError(f"on_ranks takes a function of a rank's model, not {type(function).__name__}")
    return ranks.on_ranks(model, function, args)

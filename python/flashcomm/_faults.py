"""Tells the other ranks of an error on this one, and gets a group going again after it.

An error in an op or a layer skips a call. If all ranks skip it the group goes on; otherwise it breaks, because nothing
shows where each caller is. A model's forward pass or `generate` is a request, whose start is such a place: an error
anywhere in one ends it on all ranks, and the next starts the group afresh.
"""

import contextlib
import sys

import torch

from flashcomm._group import GroupInfo, constant_when_traced
from flashcomm._native import _C


def describe(error: BaseException | None) -> str:
    """An error's type, and its first line."""
    line = str(error).strip().partition("\n")[0].encode(errors="replace").decode()
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


@constant_when_traced  # so that it also runs when the error arises while tracing
def skip_call(group_name: str, device: torch.device | str, communicates: bool = True) -> None:
    """Counts the error being handled as a failed call, so that no peer waits for it or pairs with the next.

    Telling the peers can take a wait for them, which suits neither Ctrl-C nor a call that would not have communicated.
    """
    error = sys.exc_info()[1]
    with contextlib.suppress(ValueError):  # the group is gone, or does not serve the device
        _C.skip_call(group_name, str(device), _describe_handled(error), communicates and not _is_interrupt(error))


def begin_request(tp: GroupInfo, device: torch.device) -> None:
    """Starts the group afresh if its last call failed. Only then is it collective."""
    if tp.name and device.type != "meta" and not torch.compiler.is_compiling():
        _C.begin_request(tp.name, str(device))


def end_request(tp: GroupInfo, device: torch.device) -> None:
    """Follows a request, however it has ended. It talks to no other rank."""
    if not torch.compiler.is_compiling():
        with contextlib.suppress(ValueError):
            _C.end_request(tp.name, str(device))


@constant_when_traced
def abandon_request(group_name: str, device: torch.device) -> None:
    """Ends the request on all ranks, with the error being handled as its cause."""
    error = sys.exc_info()[1]
    with contextlib.suppress(ValueError):
        _C.abandon_request(group_name, str(device), _describe_handled(error), not _is_interrupt(error))


def _describe_handled(error: BaseException | None) -> str:
    return "an error while it was compiled" if error is None else describe(error)


def _is_interrupt(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception)

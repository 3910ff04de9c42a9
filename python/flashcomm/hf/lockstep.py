"""A forward pass or a `generate` call, as the ranks of a group make it together. See `flashcomm._faults`."""

import contextlib
import os
import signal
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from flashcomm import _faults, _ops
from flashcomm._compare import expect_equal, settings_in, summary
from flashcomm._group import GroupInfo, constant_when_traced

_turns: dict[str, threading.RLock] = {}  # by group name
_running: dict[str, "GenerateCall | None"] = {}
_PRIME, _SPREAD = 2**31 - 1, 1_327_217_885  # of a checksum in tensor ops, which a compiled pass can keep too
os.register_at_fork(after_in_child=_turns.clear)


def turn(tp: GroupInfo) -> threading.RLock:
    """Threads hold this for a whole forward pass or `generate`, whose calls must not be mixed with another's."""
    return _turns.get(tp.name) or _turns.setdefault(tp.name, threading.RLock())


def running_request(tp: GroupInfo) -> "GenerateCall | None":
    """For the thread whose turn it is."""
    return _running.get(tp.name)


def is_generating(tp: GroupInfo) -> bool:
    """As `running_request`, in a form that a compiler can guard on."""
    return tp.name in _running


def begin_pass(tp: GroupInfo, device: torch.device, tensors: list[Tensor], cache: Any, config: Any = None) -> None:
    """For a forward pass outside `generate`, whose inputs are then compared with its calls."""
    length = 0 if cache is None else cached_tokens(cache)
    if isinstance(length, Tensor):
        tensors, length = [*tensors, length], 0
    expect_equal(tp, device, tensors, length if config is None else length + _checksum_of(config))
    _faults.begin_request(tp, device)


@constant_when_traced
def _checksum_of(config: Any) -> int:
    return zlib.crc32(summary(settings_in(vars(config), "config")).encode())


def history(cache: Any, tp: GroupInfo, device: torch.device) -> Tensor | None:
    """A checksum of the inputs that a cache was filled from. Each rank's keys are its own, and cannot be compared.

    It is kept with the rank added, so that another rank's cache differs too.
    """
    if device.type != "cpu" or tp.size == 1 or torch.compiler.is_exporting():
        return None
    if (kept := getattr(cache, "_flashcomm_history", None)) is None:
        return torch.zeros((), dtype=torch.long, device="cpu")
    return (kept - tp.rank) * (cached_tokens(cache) > 0)  # it may have been reset


def note_history(before: Tensor | None, inputs: Iterable[Tensor], results: Iterable[Any], tp: GroupInfo) -> None:
    """`before` is the history of the cache that a call was given."""
    caches = [each for each in results if not isinstance(each, Tensor) and hasattr(each, "get_seq_length")]
    if before is None or not caches:
        return
    for tensor in inputs:
        values = tensor.detach().contiguous().view(-1).view(torch.int16) if tensor.is_floating_point() else tensor
        weights = torch.arange(_SPREAD, (values.numel() + 1) * _SPREAD, _SPREAD, device="cpu") % _PRIME
        before = torch.add((values.reshape(-1) * weights).sum(), before, alpha=_SPREAD) % _PRIME
    for cache in caches:
        cache._flashcomm_history = before + tp.rank


def run_fed_step(tp: GroupInfo, device: torch.device, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """A decode step whose inputs one process has sent to all ranks. As in `generate`, they need no comparing."""
    with turn(tp):
        try:
            _running[tp.name] = None
            return forward(**kwargs)
        except BaseException:
            _faults.abandon_request(tp.name, device)
            raise
        finally:
            _running.pop(tp.name, None)


def cached_tokens(cache: Any) -> int | Tensor:
    try:
        return cache.get_seq_length()
    except (AttributeError, ValueError):  # a recurrent state has no length
        return 0


def check_batched(ids: Any) -> None:
    if isinstance(ids, Tensor) and ids.dim() < 2:
        raise ValueError(f"input_ids is {list(ids.shape)}, but must be [batch, length]; add a dimension with ids[None]")


class GenerateCall:
    """One `generate` call, from which all ranks return or all raise. An error reaches them in one of two ways.

    On the CPU it ends their waits at once. An accelerator's collectives cannot be called off, so there an error that
    can wait is held: this rank goes on to the end of the step, stops all sequences there, and then all raise.
    """

    def __init__(self, tp: GroupInfo, device: torch.device) -> None:
        self.tp, self.device = tp, device
        self.can_interrupt_peers = device.type == "cpu"
        self.held: BaseException | None = None
        self._holds_ctrl_c = True
        self._in_step = False  # whether all ranks know how the request has ended

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The caller must have the group's turn."""
        with self._watching_ctrl_c():
            _faults.begin_request(self.tp, self.device)
            try:
                _running[self.tp.name] = self
                self._holds_ctrl_c = not self.can_interrupt_peers
                yield
                self._holds_ctrl_c = True  # a peer may complete the last exchange, and would never learn of it
                if _ops.stack_ranks(torch.tensor(self.held is not None, device=self.device), self.tp).any():
                    self.raise_held()
            except BaseException:
                self._holds_ctrl_c = True
                if not self._in_step:
                    _faults.abandon_request(self.tp.name, self.device)
                raise
            finally:
                _running.pop(self.tp.name, None)
                _faults.end_request(self.tp, self.device)
        if self.held is not None:
            raise self._take_held()

    def attempt(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the caller's code, and holds any error. Returns None if there is one, from now or before."""
        if self.held is None:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                self.held = error
        return None

    def raise_held(self) -> None:
        """Collective, once an exchange has shown that some rank holds an error."""
        self._holds_ctrl_c = True
        errors = _ops.share_text("" if self.held is None else _faults.describe(self.held), self.tp)
        rank = next(rank for rank, text in enumerate(errors) if text)
        self.raise_together(
            self._take_held() or RuntimeError(f"flashcomm: rank {rank} failed in generate: {errors[rank]}")
        )

    def raise_together(self, error: BaseException) -> None:
        """For an error that all ranks raise at this point, and that so needs no announcing."""
        self._in_step = True
        try:
            raise error
        finally:
            del error  # or its traceback would hold it, and the model with it, in a cycle

    def _take_held(self) -> Any:
        held, self.held = self.held, None
        return held

    @contextlib.contextmanager
    def _watching_ctrl_c(self) -> Iterator[None]:
        previous = signal.getsignal(signal.SIGINT)
        if not callable(previous) or threading.current_thread() is not threading.main_thread():
            yield
            return

        def on_ctrl_c(number: int, frame: Any) -> None:
            if self._holds_ctrl_c and self.held is None:  # a second one is never held
                self.attempt(previous, number, frame)
            else:
                previous(number, frame)

        try:
            signal.signal(signal.SIGINT, on_ctrl_c)
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

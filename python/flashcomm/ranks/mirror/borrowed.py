"""Settings of the caller's process that rank 0 needs for the length of a call, and then puts back."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_lock = threading.Lock()
_own_threads: dict[int, int] = {}  # of each thread that is inside `fewer_threads`


@contextlib.contextmanager
def fewer_threads(threads: int) -> Iterator[None]:
    """Leaves the other cores to the other ranks."""
    me = threading.get_ident()
    if me in _own_threads:
        yield
        return
    with _lock:
        # A new thread starts with the count that was set last, which may be that of another thread's call.
        own = _own_threads[me] = max([torch.get_num_threads(), *_own_threads.values()])
    try:
        if own > threads:
            torch.set_num_threads(threads)
        yield
    finally:
        with _lock:
            del _own_threads[me]
            if own > threads:
                torch.set_num_threads(own)


class _Gate:
    """Stands before the program's handler of Ctrl-C."""

    installed: "_Gate | None" = None

    def __init__(self, handler: Callable[[int, Any], Any]) -> None:
        self.handler = handler
        self.presses: int | None = None  # counted while the first is held back

    def __call__(self, number: int, frame: Any) -> None:
        if self.presses is not None:
            self.presses += 1
        if self.presses != 1:
            self.handler(number, frame)


@contextlib.contextmanager
def ctrl_c_gated() -> Iterator[_Gate | None]:
    """Within it `ctrl_c_held_back` need not swap handlers, which at each token would slow a small model down."""
    if threading.current_thread() is not threading.main_thread():
        yield None
    elif _Gate.installed or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield _Gate.installed
    else:
        gate = _Gate(handler)
        try:
            _Gate.installed = gate
            signal.signal(signal.SIGINT, gate)
            yield gate
        finally:
            _Gate.installed = None
            if signal.getsignal(signal.SIGINT) is gate:
                signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends; a second one at once."""
    with ctrl_c_gated() as gate:
        if gate is None or gate.presses is not None:
            yield
            return
        gate.presses = 0
        try:
            yield
        finally:
            presses, gate.presses = gate.presses, None
            if presses == 1:
                gate.handler(signal.SIGINT, None)

"""Settings of the caller's process that rank 0 needs for the length of a call, and then puts back."""

import contextlib
import signal
import threading
from collections.abc import Iterator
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


@contextlib.contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends; a second one at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler):
        yield
        return

    def hold(number: int, frame: Any) -> None:
        held.append(number)
        if len(held) > 1:
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if len(held) == 1:
            handler(signal.SIGINT, None)

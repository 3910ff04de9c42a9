"""Keeps the caller's threads off the ranks' cores."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_lock = threading.Lock()
_own_counts: dict[int, int] = {}  # of each thread that is inside `one_thread`


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """After each op on the logits, OpenMP's other threads would spin while the ranks compute the next token."""
    me = threading.get_ident()
    with _lock:
        # A new thread starts with the count that was set last, which may be that of another thread's call.
        own = _own_counts[me] = max([torch.get_num_threads(), *_own_counts.values()])
    try:
        torch.set_num_threads(1)
        yield
    finally:
        with _lock:
            del _own_counts[me]
            torch.set_num_threads(own)

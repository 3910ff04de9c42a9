"""Reads from disk no more of a mapped file than a rank takes.

The kernel reads far around a page that is touched. On one host the other ranks want that too; on several it is waste.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor

_MOST_AT_ONCE = 128 << 10  # the kernel may fetch no more for one piece of advice
_is_sparing: ContextVar[bool] = ContextVar("is_sparing", default=False)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@contextlib.contextmanager
def reading_no_further(is_sparing: bool) -> Iterator[None]:
    token = _is_sparing.set(is_sparing)
    try:
        yield
    finally:
        _is_sparing.reset(token)


def fetched(view: Tensor) -> Tensor:
    """A view of a mapped file, whose pages, and no others, the kernel has been asked for."""
    if _is_sparing.get() and view.numel():
        _advise(view.data_ptr(), _extent(view), mmap.MADV_RANDOM)
        for address, size in _runs(view):
            for done in range(0, size, _MOST_AT_ONCE):
                _advise(address + done, min(size - done, _MOST_AT_ONCE), mmap.MADV_WILLNEED)
    return view


def _runs(view: Tensor) -> Iterator[tuple[int, int]]:
    """The addresses and sizes of its stretches between which whole pages lie."""
    if view.dim() < 2 or view.is_contiguous():
        yield view.data_ptr(), _extent(view)
    elif view.dim() > 2:
        for part in view:
            yield from _runs(part)
    elif (pitch := view.stride(0) * view.element_size()) - (size := _extent(view[0])) < mmap.PAGESIZE:
        yield view.data_ptr(), _extent(view)
    else:
        yield from ((view.data_ptr() + row * pitch, size) for row in range(len(view)))


def _extent(view: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return (last + 1) * view.element_size()


def _advise(address: int, size: int, advice: int) -> None:
    _madvise(address - address % mmap.PAGESIZE, size + address % mmap.PAGESIZE, advice)

"""Memory for weights on the CPU, on the kernel's transparent huge pages.

A decode step reads every weight once, so on small pages it misses the TLB every 4 KiB. A small model's matrices are
less than one huge page each, so weights lie side by side in large mappings. Each still has a storage of its own, which
is all that `torch.save` writes, and gives its memory back when it is freed.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_HUGE_PAGE = 2 << 20
_ARENA = 256 << 20  # of addresses; only what is written takes memory
_SMALLEST = 16 * mmap.PAGESIZE  # a smaller tensor would lose too much by taking whole pages


class _Arena(mmap.mmap):
    """A mapping that is handed out from a huge page's boundary on. It lasts as long as any of its tensors."""

    address: int
    used: int

    @classmethod
    def of(cls, size: int) -> "_Arena":
        arena = cls(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        arena.address = torch.frombuffer(arena, dtype=torch.uint8).data_ptr()
        arena.used = -arena.address % _HUGE_PAGE
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            arena.madvise(mmap.MADV_HUGEPAGE)
        return arena

    def take(self, size: int) -> memoryview:
        start, self.used = self.used, self.used + size
        memory = memoryview(self)[start : self.used]
        weakref.finalize(memory, self._release, start, size).atexit = False
        return memory

    def _release(self, start: int, size: int) -> None:
        with contextlib.suppress(OSError):  # locked memory stays until the mapping goes
            self.madvise(mmap.MADV_DONTNEED, start, size)
            self.madvise(mmap.MADV_NOHUGEPAGE, start, size)  # or the kernel would fill the hole again


_arenas: weakref.WeakSet[_Arena] = weakref.WeakSet()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, is_temporary: bool = False) -> Tensor:
    """`torch.empty` for a weight. A temporary one gets a mapping of its own, so that it leaves no hole behind."""
    count = math.prod(shape)
    if device.type != "cpu" or count * dtype.itemsize < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    if is_temporary:
        memory = _Arena.of(size).take(size)
    else:
        with _lock:
            arena = next((arena for arena in _arenas if len(arena) - arena.used >= size), None)
            _arenas.add(arena := arena or _Arena.of(max(size, _ARENA)))
            memory = arena.take(size)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape)


def allocate(module: nn.Module, device: torch.device) -> None:
    """`module.to_empty`, for the module's own tensors alone."""
    module._apply(lambda tensor: empty(tensor.shape, tensor.dtype, device), recurse=False)


def move(model: nn.Module) -> None:
    """Moves the parameters that lie elsewhere in the CPU's memory, one at a time. Those that share memory stay."""
    parameters = [each for each in model.parameters() if each.is_cpu and each.nbytes >= _SMALLEST]
    storages = [each.untyped_storage().data_ptr() for each in parameters]
    with _lock:
        ours = [range(arena.address, arena.address + len(arena)) for arena in _arenas]
    for parameter, address in zip(parameters, storages, strict=True):
        if parameter.is_contiguous() and storages.count(address) == 1 and not any(address in span for span in ours):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = empty(parameter.shape, parameter.dtype, parameter.device).copy_(parameter.data)

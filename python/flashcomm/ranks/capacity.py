"""What this rank's host has to offer: its free memory, and the speed at which it reads weights."""

import contextlib
import os
import re
import resource
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from flashcomm import _huge_pages, _ops
from flashcomm.ranks.cores import cgroup_folders

_LARGER_THAN_CACHES, _WIDTH, _SECONDS = 128 << 20, 4096, 0.4
# A cgroup's limit, its use, and the key for the files in that use, which the kernel can drop: versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


class Room(NamedTuple):
    free: int  # bytes
    pool: int  # equal on the ranks that draw on the same memory
    swap: int = 0


def host_id() -> int:
    """Equal on the ranks that share /dev/shm."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return zlib.crc32(f"{boot} {os.stat('/dev/shm').st_dev if os.path.exists('/dev/shm') else ''}".encode())


def room() -> Room:
    """The tightest of the limits that the machine, a container and `ulimit` set."""
    swap = _kibibytes("/proc/meminfo", "SwapFree")
    limits = [(_kibibytes("/proc/meminfo", "MemAvailable"), "", swap), *((*each, swap) for each in _room_in_cgroups())]
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append((limit - _kibibytes("/proc/self/status", field), str(os.getpid()), 0))
    free, source, swap = min(limits)
    return Room(max(free, 0), zlib.crc32(source.encode(), host_id()), swap)


def read_speed(free: int) -> float:
    """The bytes a second that a decode step's matmul reads. It is a mean over time, so a quota or a rival counts."""
    rows = max(min(_LARGER_THAN_CACHES, free // 8) // (2 * _WIDTH), 1)
    weight = _huge_pages.empty([rows, _WIDTH], torch.bfloat16, torch.device("cpu"), is_temporary=True).fill_(1).t()
    x, passes, start = weight.new_ones(1, _WIDTH), 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        _ops.local_mm(x, weight)
        passes += 1
    return passes * weight.nbytes / seconds


def show_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"


def _room_in_cgroups() -> Iterator[tuple[int, str]]:
    for folder in cgroup_folders("memory"):
        for limit, used, files in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file; or "max", which is no limit
                cached = sum(map(int, re.findall(rf"^{files} (\d+)", (folder / "memory.stat").read_text(), re.M)))
                yield int((folder / limit).read_text()) - int((folder / used).read_text()) + cached, str(folder)


def _kibibytes(file: str, field: str) -> int:
    return 1024 * int(Path(file).read_text().partition(f"{field}:")[2].split()[0])

"""The cores and NUMA nodes that this process may use, and each rank's share of them."""

import contextlib
import ctypes
import os
import platform
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

_SYSTEM, _CGROUPS, _OWN_CGROUPS = Path("/sys/devices/system"), Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The numbers of get_mempolicy and set_mempolicy, for which the C library has no functions.
_POLICY_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_MPOL_DEFAULT, _MPOL_PREFERRED, _MPOL_INTERLEAVE = 0, 1, 3


class Core(NamedTuple):
    node: int
    cpus: frozenset[int]  # its hardware threads


class Place(NamedTuple):
    """Where a rank runs."""

    cpus: frozenset[int]
    nodes: list[int]  # that hold its memory
    threads: int


def count_nodes() -> int:
    """The NUMA nodes that are worth a rank each."""
    return max(min([len(_main_nodes(_cores())), *map(int, _quotas())]), 1)


def places(ranks: int) -> list[Place]:
    """With a rank for each node or more, none spans two. Ranks that outnumber a node's cores share all of them."""
    cores = _cores()
    sizes = Counter(core.node for core in cores)
    if ranks == len(nodes := _main_nodes(cores)) > 1:
        groups = [([core for core in cores if core.node == node], 1) for node in nodes]
    elif ranks < len(sizes):
        groups = [(cores, ranks)]
    else:
        dealt = dict.fromkeys(sizes, 0)
        for _ in range(ranks):  # to the node that leaves it the most cores
            dealt[max(dealt, key=lambda node: sizes[node] / (dealt[node] + 1))] += 1
        groups = [([core for core in cores if core.node == node], count) for node, count in dealt.items() if count]
    found = []
    for shared, count in groups:
        each = len(shared) // count
        for index in range(count):
            own = shared[index * each : (index + 1) * each] or shared
            cpus = frozenset(cpu for core in own for cpu in core.cpus)
            found.append(Place(cpus, _main_nodes(own), _within_quota(each, ranks)))
    return found


def occupy(place: Place) -> None:
    """Pins this process. What it allocates from now on lies on the place's nodes, while they have room."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), place.cpus)
    _prefer_memory_of(place.nodes)
    use_threads(place.threads)


def threads_for(ranks: int, ranks_in_quota: int | None = None) -> int:
    """The threads of each of `ranks` that share this process's cores. More ranks than that may share its quota."""
    return _within_quota(len(_cores()) // ranks, ranks_in_quota or ranks)


def use_threads(threads: int) -> None:
    """Makes torch use that many, unless the user has chosen."""
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads)


def _cores() -> list[Core]:
    """The physical cores in the affinity mask, which a cpuset narrows too. Neighbours come together."""
    lists = _SYSTEM.glob("node/node[0-9]*/cpulist")
    node_of = {cpu: int(file.parent.name.removeprefix("node")) for file in lists for cpu in _read_list(file)}
    cores: dict[tuple[int, int, int], set[int]] = {}
    for cpu in os.sched_getaffinity(0):
        topology = _SYSTEM / f"cpu/cpu{cpu}/topology"
        socket = min(_read_list(topology / "physical_package_id"), default=0)
        first_sibling = min(_read_list(topology / "thread_siblings_list"), default=cpu)
        cores.setdefault((socket, node_of.get(cpu, 0), first_sibling), set()).add(cpu)
    return [Core(key[1], frozenset(cores[key])) for key in sorted(cores)]


def _read_list(file: Path) -> list[int]:
    """The numbers of a list such as `0-3,8`. Empty if the kernel does not tell."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in file.read_text().split(",")]
    except (OSError, ValueError):
        return []
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def _main_nodes(cores: list[Core]) -> list[int]:
    """Leaves out a node with under half the cores of the largest, since all ranks wait for the slowest."""
    sizes = Counter(core.node for core in cores)
    return [node for node, size in sizes.items() if 2 * size >= max(sizes.values())]


def _prefer_memory_of(nodes: list[int]) -> None:
    """Leaves a policy that numactl has set. If the kernel refuses, a page lies where it is first touched."""
    if calls := _POLICY_CALLS.get(platform.machine()):
        syscall, word, mode = ctypes.CDLL(None).syscall, ctypes.c_ulong, ctypes.c_int(-1)
        syscall(word(calls[0]), ctypes.byref(mode), None, word(0), None, word(0))
        if mode.value == _MPOL_DEFAULT:
            mask = (word * (max(nodes) // 64 + 1))()
            for node in nodes:
                mask[node // 64] |= 1 << node % 64
            policy = _MPOL_PREFERRED if len(nodes) == 1 else _MPOL_INTERLEAVE
            syscall(word(calls[1]), word(policy), mask, word(64 * len(mask) + 1))


def _within_quota(threads: int, ranks: int) -> int:
    return max(min([threads, *(int(quota / ranks) for quota in _quotas())]), 1)


def _quotas() -> Iterator[float]:
    """The CPU quotas of this process's cgroup and of those above it, in CPUs."""
    for folder in cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # no such file; or "max", which is no quota
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def cgroup_folders(controller: str) -> Iterator[Path]:
    """A container often has its own cgroup mounted as the root, so that its full path does not exist."""
    yield from (_CGROUPS, _CGROUPS / controller)
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))

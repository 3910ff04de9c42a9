"""The cores that this process may use, and each rank's share of them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def share_cores(ranks: int) -> list[list[set[int]]]:
    """Each rank's physical cores, as sets of the CPUs that share one. Empty if there are too few to go round."""
    cores: dict[tuple[int, int], set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            first_sibling = int((topology / "thread_siblings_list").read_text().replace("-", ",").split(",")[0])
        except (OSError, ValueError):
            socket, first_sibling = 0, cpu
        cores.setdefault((socket, first_sibling), set()).add(cpu)
    ordered, each = [cores[key] for key in sorted(cores)], len(cores) // ranks
    return [ordered[rank * each : (rank + 1) * each] for rank in range(ranks)]


def threads_for(ranks: int, ranks_in_quota: int | None = None) -> int:
    """The threads of each of `ranks` that share this process's cores. More ranks than that may share its quota."""
    shares = [int(quota / (ranks_in_quota or ranks)) for quota in _quotas()]
    return max(min([len(share_cores(ranks)[0]), *shares]), 1)


def use_threads(threads: int) -> None:
    """Makes torch use that many, unless the user has chosen."""
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads)


def _quotas() -> Iterator[float]:
    """The CPU quotas of this process's cgroup and of those above it, in CPUs."""
    for folder in _cgroup_folders():
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # no such file; or "max", which is no quota
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _cgroup_folders() -> Iterator[Path]:
    """A container often has its own cgroup mounted as the root, so that its full path does not exist."""
    yield from (_CGROUPS, _CGROUPS / "cpu")
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))

"""Which device each rank takes, and which back end of torch.distributed joins them."""

import os
from typing import Any

import torch
import torch.distributed as dist

from flashcomm.ranks import cores

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
MOST_RANKS = 64
# Where each back end listens. Ranks of one host need nothing but the loopback interface.
LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), "lo")


def is_auto(tp: Any) -> bool:
    return isinstance(tp, str) and tp.strip().lower() == "auto"


def count_ranks(tp: Any, device: torch.device | str) -> int:
    """The number of ranks to start. For "auto", one for each NUMA node, or for each accelerator from `device` on."""
    if is_auto(tp):
        kind, first, found = _find(device)
        return min(cores.count_nodes() if kind == "cpu" else max(found - first, 1), MOST_RANKS)
    if not isinstance(tp, int) or isinstance(tp, bool) or not 1 <= tp <= MOST_RANKS:
        raise ValueError(f"tp is {tp!r}, but must be 'auto' or a whole number from 1 to {MOST_RANKS}")
    return tp


def devices_for(ranks: int, device: torch.device | str) -> list[torch.device]:
    """A device for each of this host's ranks, counting up from `device`."""
    kind, first, found = _find(device)
    if kind == "cpu":
        return [torch.device("cpu")] * ranks
    if found < first + ranks:
        raise ValueError(f"{ranks} ranks on '{device}' need {first + ranks} devices here, but torch finds {found}")
    return [torch.device(kind, first + rank) for rank in range(ranks)]


def _find(device: torch.device | str) -> tuple[str, int, int]:
    """The kind of device, its index, and how many of that kind there are."""
    name = str(device).strip().lower()
    kind = name.partition(":")[0]
    if kind not in BACKENDS:
        raise ValueError(f"device is '{device}', but must be one of {', '.join(BACKENDS)}")
    if not hasattr(torch, kind):
        raise ValueError(f"device is '{device}', which torch does not know; is torch_npu installed?")
    return kind, torch.device(name).index or 0, torch.get_device_module(kind).device_count()


def select(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def become_rank(rank: int, all_devices: list[torch.device]) -> cores.Place:
    """Gives a process that we have started its cores, its memory and its device."""
    os.environ.update(LOOPBACK)
    if all_devices[rank].type == "npu":
        _set_up_hccl()
    cores.occupy(place := cores.places(len(all_devices))[rank])
    select(all_devices[rank])
    return place


def _set_up_hccl() -> None:
    """For a world of our own, which may share its NPUs with another."""
    os.environ.pop("RANK_TABLE_FILE", None)  # torch_npu would build the world from the ranks of that job
    os.environ.setdefault("HCCL_NPU_SOCKET_PORT_RANGE", "auto")  # or every process on an NPU binds port 16666
    if "HCCL_IF_BASE_PORT" not in os.environ:  # the range would override it
        os.environ.setdefault("HCCL_HOST_SOCKET_PORT_RANGE", "auto")


def abort_world(device: torch.device) -> None:
    """Calls off the default group's collectives, from any thread. On the CPU they end when a peer leaves."""
    world: Any = dist.group.WORLD
    if world is not None and device.type == "npu":  # ProcessGroupHCCL does not override torch's `abort`
        world._get_backend(device).abort_hccl_comm("a call failed on a rank")
    elif world is not None and device.type != "cpu":
        world.abort()

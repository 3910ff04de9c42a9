"""Which device each rank takes, and which back end of torch.distributed joins them."""

import contextlib
from typing import Any

import torch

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


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """`select`, for one block."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)

"""Which device each rank takes, and which back end of torch.distributed joins them."""

import contextlib
from typing import Any

import torch

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
MOST_RANKS = 64
# Where each back end listens. Ranks of one host need nothing but the loopback interface.
LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), "lo")


def check_size(tp: Any) -> None:
    if not isinstance(tp, int) or isinstance(tp, bool) or not 1 <= tp <= MOST_RANKS:
        raise ValueError(f"tp is {tp!r}, but must be a whole number from 1 to {MOST_RANKS}")


def devices_for(ranks: int, device: torch.device | str) -> list[torch.device]:
    """A device for each of this host's ranks, counting up from `device`."""
    name = str(device).strip().lower()
    kind = name.partition(":")[0]
    if kind not in BACKENDS:
        raise ValueError(f"device is '{device}', but must be one of {', '.join(BACKENDS)}")
    if kind == "cpu":
        return [torch.device("cpu")] * ranks
    if not hasattr(torch, kind):
        raise ValueError(f"device is '{device}', which torch does not know; is torch_npu installed?")
    first, found = torch.device(name).index or 0, torch.get_device_module(kind).device_count()
    if found < first + ranks:
        raise ValueError(f"{ranks} ranks on '{device}' need {first + ranks} devices here, but torch finds {found}")
    return [torch.device(kind, first + rank) for rank in range(ranks)]


def select(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """`select`, for one block."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)

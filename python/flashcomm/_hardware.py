"""What this process runs on."""

import functools
import platform
from pathlib import Path

import torch


@functools.cache
def _cpuinfo() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def cpu_flags() -> list[str]:
    return (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()


def device_name(device: torch.device | str) -> str:
    """A name that tells one model of chip from another. Virtual machines give CPUs vague names, hence the numbers."""
    device = torch.device(device)
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device.index))
    info = _cpuinfo()
    numbers = [f"{key} {info[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info]
    return f"{info.get('model name', 'CPU')} ({', '.join([platform.machine(), *numbers])})"

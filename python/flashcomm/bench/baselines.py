"""The in-place fp32 all-reduces that flashcomm is timed against, and the scheduling that is fair to them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from flashcomm.bench.timing import Variant


def torch_baselines(device: torch.device) -> dict[str, Variant]:
    baselines = {str(dist.get_backend()): Variant(dist.all_reduce)}
    if device.type == "cpu":
        baselines["gloo under chrt -b 0"] = Variant(dist.all_reduce, batch_scheduling)
    return baselines


def on_every_thread(setter: Callable[..., None], *values: Any) -> None:
    """Linux keeps affinity and policy for each thread, and gloo's and OpenMP's threads exist already."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            setter(int(thread), *values)


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """What `chrt -b 0` sets. Under the default scheduler gloo stalls for milliseconds, which flatters everyone else."""
    own = os.sched_getscheduler(0), os.sched_getparam(0)
    on_every_thread(os.sched_setscheduler, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        on_every_thread(os.sched_setscheduler, *own)

"""The other libraries' in-place fp32 all-reduces, as far as they are installed."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flashcomm.bench.report import Report
from flashcomm.bench.timing import Stopwatch


class Peer(NamedTuple):
    all_reduce: Callable[[Tensor], Any]
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def all_reduce_peers(watch: Stopwatch, report: Report, share_memory: bool) -> dict[str, Peer]:
    peers = {str(dist.get_backend()): Peer(dist.all_reduce)}
    if watch.device.type != "cpu":
        return peers
    peers["gloo under chrt -b 0"] = Peer(dist.all_reduce, batch_scheduling)
    for name, make in (("MPICH", _mpich), ("DeepSpeed shm", _deepspeed)) if share_memory else ():
        if peer := make(watch):
            peers[name] = peer
        else:
            report.note(f"{name} is left out: it is missing or does not build, or torchrun started the ranks.")
    return peers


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


def _mpich(watch: Stopwatch) -> Peer | None:
    if "PMI_RANK" not in os.environ:
        return None
    from mpi4py import MPI

    return Peer(lambda x: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x.numpy()))


def _deepspeed(watch: Stopwatch) -> Peer | None:
    if not all(watch.gather(importlib.util.find_spec("deepspeed") is not None)) or "MASTER_PORT" in os.environ:
        return None
    key = str(watch.gather(os.getpid())[0])  # it names its files in /dev/shm after this "port", and opens none
    size, rank = dist.get_world_size(), dist.get_rank()
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=key)
    library = None
    with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(ImportError, OSError, RuntimeError):
        from deepspeed.ops.op_builder import ShareMemCommBuilder

        library = ShareMemCommBuilder().load(verbose=False)
    if not all(watch.gather(library is not None)) or library is None:
        return None
    library.initialize(size, rank)
    watch.gather("all have mapped the files")
    for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{key}_{rank}"):
        file.unlink()
    return Peer(torch.ops.deepspeed.inference_all_reduce_.default)

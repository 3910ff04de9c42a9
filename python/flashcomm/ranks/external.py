"""Joins the ranks that another launcher has started."""

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashcomm.config import parse_integer, trim
from flashcomm.ranks import cores, devices, interfaces
from flashcomm.ranks.failures import Failure, RankError

# Each launcher's variables for the rank, the number of ranks, and how many of them are on this host. Slurm comes last,
# because the others are often run inside its jobs.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_DEFAULT_PORT = "29500"
_MEETING_SECONDS = 300  # for all ranks to come
_NOTICE_SECONDS = 10  # for a rank that has failed to tell the others
_worlds = itertools.count()  # a launcher's store outlives a world, and so would its keys


class Job(NamedTuple):
    """This process's place among the ranks of another launcher."""

    launcher: str
    rank: int
    size: int
    on_one_host: bool  # as far as the launcher tells


def find_job() -> Job | None:
    """None if no launcher has started this process as one of several ranks, or as torchrun's only one."""
    for launcher, rank, size, local_size in _LAUNCHERS:
        if not (_variable(rank) and _variable(size)) or (launcher == "srun" and _is_slurm_script()):
            continue
        ranks = parse_integer(size, _variable(size), 1, 1 << 20)
        if ranks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        own = parse_integer(rank, _variable(rank), 0, ranks - 1)
        return Job(launcher, own, ranks, on_one_host=_variable(local_size) == str(ranks))
    return None


class Meeting:
    """Where a job's ranks wait for each other before they are a group. If one fails by then, all raise."""

    def __init__(self, job: Job) -> None:
        self.job, self.is_over = job, False
        self._store: dist.Store | None = None

    def connect(self, seconds: float = _MEETING_SECONDS) -> dist.Store:
        if self._store is None:
            self._store = dist.PrefixStore(f"flashcomm/{next(_worlds)}", _connect(self.job, timedelta(seconds=seconds)))
        return self._store

    def exchange(self, subject: str, value: Any) -> list[Any]:
        store, keys = self.connect(), [f"{subject}/{rank}" for rank in range(self.job.size)]
        store.set(keys[self.job.rank], json.dumps(value))
        if not _wait_until(lambda: store.check(keys) or store.check(["failure"]), _MEETING_SECONDS):
            late = next((rank for rank, key in enumerate(keys) if not store.check([key])), 0)
            raise TimeoutError(f"rank {late} has not joined after {_MEETING_SECONDS} s; see what it has printed")
        if store.check(["failure"]):
            rank, *failure = json.loads(store.get("failure"))
            raise RankError(rank, Failure(*failure))
        return [json.loads(store.get(key)) for key in keys]

    def fail(self, error: Exception) -> None:
        self.is_over = True
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # there is nobody to tell
            store = self.connect(_NOTICE_SECONDS)
            store.compare_set("failure", "", json.dumps([self.job.rank, str(error), type(error).__name__]))
            store.add("informed", 1)
            if self.job.rank == 0 and "TORCHELASTIC_RUN_ID" not in os.environ:  # the store ends with this process
                _wait_until(lambda: store.add("informed", 0) == self.job.size, _NOTICE_SECONDS)


_meeting: ContextVar[Meeting | None] = ContextVar("meeting", default=None)


@contextlib.contextmanager
def meeting_of(job: Job) -> Iterator[Meeting]:
    """Around all that a rank does until it has joined. An error in there is raised on the other ranks too."""
    outer = _meeting.get()
    meeting = outer if outer and not outer.is_over else Meeting(job)
    token = _meeting.set(meeting)
    try:
        yield meeting
    except Exception as error:
        if not meeting.is_over:
            meeting.fail(error)
        raise
    finally:
        _meeting.reset(token)


def join(job: Job, device: torch.device | str) -> None:
    """Makes the job's ranks the default process group, and gives this one its device and its share of the cores."""
    with meeting_of(job) as meeting:
        host, cpus = socket.gethostname(), os.sched_getaffinity(0)
        places = meeting.exchange("place", [host, list(cpus), interfaces.address_towards(_master_of(job))])
        here = {rank: theirs for rank, (their_host, theirs, _) in enumerate(places) if their_host == host}
        cores.use_threads(cores.threads_for(sum(not cpus.isdisjoint(theirs) for theirs in here.values()), len(here)))
        if interfaces.is_loopback(_master_of(job)):
            os.environ.update({name: value for name, value in devices.LOOPBACK.items() if name not in os.environ})
        elif not _variable("GLOO_SOCKET_IFNAME") and (
            name := interfaces.interface_for(job.rank, [p[2] for p in places])
        ):
            os.environ["GLOO_SOCKET_IFNAME"] = name

        (own,) = devices.devices_for(1, device)
        # A rank may have been told its device, or may see no other.
        if own.type != "cpu" and ":" not in str(device) and torch.get_device_module(own).device_count() > 1:
            local_rank = int(_variable("LOCAL_RANK") or list(here).index(job.rank))
            own = devices.devices_for(local_rank + 1, device)[-1]
        devices.select(own)
        meeting.exchange("ready", None)
        meeting.is_over = True
    dist.init_process_group(devices.BACKENDS[own.type], store=meeting.connect(), rank=job.rank, world_size=job.size)


def _master_of(job: Job) -> str:
    if address := _variable("MASTER_ADDR") or ("127.0.0.1" if job.on_one_host else ""):
        return address
    raise ValueError(f"{job.launcher} started {job.size} ranks; set MASTER_ADDR to the address of rank 0's host")


def _connect(job: Job, timeout: timedelta) -> dist.Store:
    address = _master_of(job)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may hold the store itself, and may have restarted its ranks
        store, *_ = next(dist.rendezvous("env://", timeout=timeout))
        return dist.PrefixStore(_variable("TORCHELASTIC_RESTART_COUNT"), store)
    port, listener = parse_integer("MASTER_PORT", _variable("MASTER_PORT") or _DEFAULT_PORT, 1, 65535), None
    if job.rank == 0 and interfaces.is_loopback(address):  # torch would listen on every interface
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family).detach()
    return dist.TCPStore(
        address, port, job.size, job.rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
    )


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_met


def _variable(name: str) -> str:
    return trim(os.environ.get(name, ""))


def _is_slurm_script() -> bool:
    """A batch script, or the shell of salloc, has the variables of task 0, but runs alone."""
    step = _variable("SLURM_STEP_ID")
    is_task = step.isdecimal() and int(step) < 0xFFFFFFF0  # Slurm keeps the highest numbers for its own steps
    return bool(_variable("SLURM_JOB_ID") or step) and not is_task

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
DEFAULT_PORT = 29500
_MEETING_SECONDS = 300  # for all ranks to come
_PORT_SECONDS = 5  # for a connection between two ranks that are both there
_NOTICE_SECONDS = 10  # for a rank that has failed to tell the others
_worlds = itertools.count()  # a launcher's store outlives a world, and so would its keys


class Master(NamedTuple):
    """Where hosts that were started by hand meet."""

    address: str
    port: int
    interface: str  # this host's; or nothing, for the one that reaches the master
    seconds: float  # for which to try to reach it


class Job(NamedTuple):
    """This process's place among the ranks of another launcher."""

    launcher: str
    rank: int
    size: int
    on_one_host: bool  # as far as the launcher tells
    master: Master | None = None  # with no launcher


_given: ContextVar[Job | None] = ContextVar("job", default=None)


def find_job() -> Job | None:
    """None if no launcher has started this process as one of several ranks, or as torchrun's only one."""
    if job := _given.get():
        return job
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
            self.is_over = bool(self.job.master)  # if it cannot be reached now, nobody can be told
            self._store = dist.PrefixStore(f"flashcomm/{next(_worlds)}", _connect(self.job, timedelta(seconds=seconds)))
            self.is_over = False
        return self._store

    def claim_place(self) -> None:
        """Two hosts that were given one number, or another count, would wait for a rank that never comes."""
        store, job = self.connect(), self.job
        if store.add(f"claims/{job.rank}", 1) > 1:
            raise ValueError(f"two processes were started as rank {job.rank}")
        if (size := int(store.compare_set("size", "", str(job.size)))) != job.size:
            raise ValueError(f"this process was started as one of {job.size} ranks, but another as one of {size}")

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
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # there is nobody to tell
            store = self.connect(_NOTICE_SECONDS)
            store.compare_set("failure", "", json.dumps([self.job.rank, str(error), type(error).__name__]))
            store.add("informed", 1)
            if self.job.rank == 0 and "TORCHELASTIC_RUN_ID" not in os.environ:  # the store ends with this process
                _wait_until(lambda: store.add("informed", 0) == self.job.size, _NOTICE_SECONDS)
        self.is_over = True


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


@contextlib.contextmanager
def given_job(job: Job) -> Iterator[Meeting]:
    """Within it, `find_job` finds this one."""
    token = _given.set(job)
    try:
        with meeting_of(job) as meeting:
            yield meeting
    finally:
        _given.reset(token)


def join(job: Job, device: torch.device | str) -> None:
    """Makes the job's ranks the default process group, and gives this one its device and its share of the cores."""
    with meeting_of(job) as meeting:
        host, cpus = socket.gethostname(), os.sched_getaffinity(0)
        if job.master and job.master.interface:
            os.environ["GLOO_SOCKET_IFNAME"] = job.master.interface
        interfaces.check_exist(_variable("GLOO_SOCKET_IFNAME"))
        meeting.claim_place()
        places = meeting.exchange("place", [host, list(cpus), interfaces.address_towards(_master_of(job))])
        here = {rank: theirs for rank, (their_host, theirs, _) in enumerate(places) if their_host == host}
        cores.use_threads(cores.threads_for(sum(not cpus.isdisjoint(theirs) for theirs in here.values()), len(here)))
        if interfaces.is_loopback(_master_of(job)):
            os.environ.update({name: value for name, value in devices.LOOPBACK.items() if name not in os.environ})
        elif not _variable("GLOO_SOCKET_IFNAME") and (
            name := interfaces.interface_for(job.rank, [p[2] for p in places])
        ):
            os.environ["GLOO_SOCKET_IFNAME"] = name
        if not interfaces.is_loopback(_master_of(job)):
            _check_ports(meeting)

        (own,) = devices.devices_for(1, device)
        # A rank may have been told its device, or may see no other.
        if own.type != "cpu" and ":" not in str(device) and torch.get_device_module(own).device_count() > 1:
            local_rank = int(_variable("LOCAL_RANK") or list(here).index(job.rank))
            own = devices.devices_for(local_rank + 1, device)[-1]
        devices.select(own)
        meeting.exchange("ready", None)
        meeting.is_over = True
    dist.init_process_group(devices.BACKENDS[own.type], store=meeting.connect(), rank=job.rank, world_size=job.size)


def _check_ports(meeting: Meeting) -> None:
    """gloo would wait for half an hour for a rank that is behind a firewall, or on the wrong interface."""
    name = _variable("GLOO_SOCKET_IFNAME").partition(",")[0]
    address = interfaces.address_of(name)
    with socket.create_server((address, 0), backlog=meeting.job.size) if address else contextlib.nullcontext() as own:
        places = meeting.exchange("port", [name, own and own.getsockname()])
        for rank, (theirs, place) in enumerate(places):
            if theirs and not place and any(other for _, other in places):
                raise ValueError(f"rank {rank}'s interface {theirs} has no IPv4 address, but the others' have")
            if place and (why := interfaces.obstacle_to(place[0], place[1], _PORT_SECONDS)):
                raise ValueError(
                    f"cannot reach rank {rank} on its interface {theirs}, at {place[0]} port {place[1]}: {why}. "
                    "Each host needs the interface on which the others reach it, with its TCP ports open to them"
                )
        meeting.exchange("reached", None)


def _master_of(job: Job) -> str:
    if job.master:
        return job.master.address
    if address := _variable("MASTER_ADDR") or ("127.0.0.1" if job.on_one_host else ""):
        return address
    raise ValueError(f"{job.launcher} started {job.size} ranks; set MASTER_ADDR to the address of rank 0's host")


def _connect(job: Job, timeout: timedelta) -> dist.Store:
    address = _master_of(job)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may hold the store itself, and may have restarted its ranks
        store, *_ = next(dist.rendezvous("env://", timeout=timeout))
        return dist.PrefixStore(_variable("TORCHELASTIC_RESTART_COUNT"), store)
    listener = None
    port = (
        job.master.port
        if job.master
        else parse_integer("MASTER_PORT", _variable("MASTER_PORT") or DEFAULT_PORT, 1, 65535)
    )
    if job.rank == 0 and (job.master or interfaces.is_loopback(address)):  # torch would listen on every interface
        listener = interfaces.listen_as_master(address, port).detach()
    elif job.master and not _wait_until(lambda: not interfaces.obstacle_to(address, port, 1), job.master.seconds, 0.2):
        raise ValueError(
            f"cannot reach the first host at {address} port {port}: {interfaces.obstacle_to(address, port, 1)}. "
            "Start the command there first, and open that port; --wait SECONDS tries for longer"
        )
    return dist.TCPStore(
        address, port, job.size, job.rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
    )


def _wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.02) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return is_met


def _variable(name: str) -> str:
    return trim(os.environ.get(name, ""))


def _is_slurm_script() -> bool:
    """A batch script, or the shell of salloc, has the variables of task 0, but runs alone."""
    step = _variable("SLURM_STEP_ID")
    is_task = step.isdecimal() and int(step) < 0xFFFFFFF0  # Slurm keeps the highest numbers for its own steps
    return bool(_variable("SLURM_JOB_ID") or step) and not is_task

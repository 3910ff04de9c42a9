"""Joins the ranks that another launcher has started."""

import contextlib
import ipaddress
import itertools
import json
import os
import socket
from typing import NamedTuple

import torch
import torch.distributed as dist

from flashcomm.config import parse_integer, trim
from flashcomm.ranks import cores, devices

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


def join(job: Job, device: torch.device | str) -> None:
    """Makes the job's ranks the default process group, and gives this one its device and its share of the cores."""
    store = dist.PrefixStore(f"flashcomm/{next(_worlds)}", _connect(job))
    host, cpus = socket.gethostname(), os.sched_getaffinity(0)
    store.set(str(job.rank), json.dumps([host, list(cpus)]))
    places = (json.loads(store.get(str(rank))) for rank in range(job.size))
    here = {rank: theirs for rank, (their_host, theirs) in enumerate(places) if their_host == host}
    cores.use_threads(cores.threads_for(sum(not cpus.isdisjoint(theirs) for theirs in here.values()), len(here)))

    (own,) = devices.devices_for(1, device)
    # A rank may have been told its device, or may see no other.
    if own.type != "cpu" and ":" not in str(device) and torch.get_device_module(own).device_count() > 1:
        local_rank = int(_variable("LOCAL_RANK") or list(here).index(job.rank))
        own = devices.devices_for(local_rank + 1, device)[-1]
    devices.select(own)
    dist.init_process_group(devices.BACKENDS[own.type], store=store, rank=job.rank, world_size=job.size)


def _connect(job: Job) -> dist.Store:
    address = _variable("MASTER_ADDR") or ("127.0.0.1" if job.on_one_host else "")
    if not address:
        raise ValueError(f"{job.launcher} started {job.size} ranks; set MASTER_ADDR to the address of rank 0's host")
    if is_local := _is_loopback(address):
        os.environ.update({name: value for name, value in devices.LOOPBACK.items() if name not in os.environ})
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may hold the store itself, and may have restarted its ranks
        store, *_ = next(dist.rendezvous("env://"))
        return dist.PrefixStore(_variable("TORCHELASTIC_RESTART_COUNT"), store)
    port = parse_integer("MASTER_PORT", _variable("MASTER_PORT") or _DEFAULT_PORT, 1, 65535)
    if job.rank == 0 and is_local:  # torch would listen on every interface
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        return dist.TCPStore(address, port, job.size, is_master=True, master_listen_fd=listener.detach())
    return dist.TCPStore(address, port, job.size, is_master=job.rank == 0)


def _variable(name: str) -> str:
    return trim(os.environ.get(name, ""))


def _is_slurm_script() -> bool:
    """A batch script, or the shell of salloc, has the variables of task 0, but runs alone."""
    step = _variable("SLURM_STEP_ID")
    is_task = step.isdecimal() and int(step) < 0xFFFFFFF0  # Slurm keeps the highest numbers for its own steps
    return bool(_variable("SLURM_JOB_ID") or step) and not is_task


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address.lower() == "localhost"

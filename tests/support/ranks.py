"""Rank processes that are started once and reused, and the groups that tests run on."""

import dataclasses
import datetime
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashcomm
from namespaces import Network

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["flashcomm.cli", "pytest", "torch._dynamo", "transformers.models.llama.modeling_llama"]
)
# The modules that assert, but hold no tests.
HELPERS = [path.stem for path in Path(__file__).parent.glob("*.py") if path.stem not in ("namespaces", "ranks")]
HELPERS += ["captured_ops", "npu_ranks"]


class RankError(AssertionError):
    pass


class World:
    """`size` processes with a default process group."""

    def __init__(self, size, backend="gloo", timeout=120, before_init=None, context=FORKSERVER, hosts=""):
        self.network = Network(hosts) if hosts else None
        before_init = self.network.entrance(before_init) if hosts else before_init
        self.folder = tempfile.TemporaryDirectory(prefix="flashcomm-test-")
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            args = (theirs, rank, size, backend, f"{self.folder.name}/store", timeout)
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
            ours.send(before_init)  # not among the arguments, or its module would be imported too early to be rewritten

    def start(self, function, *args, **kwargs):
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))

    def results(self, ranks=None, timeout=600):
        pending = {self.pipes[rank]: rank for rank in (range(len(self.pipes)) if ranks is None else ranks)}
        results, deadline = {}, time.monotonic() + timeout
        while pending:
            ready = wait(list(pending), deadline - time.monotonic())
            if not ready:
                raise RankError(f"ranks {list(pending.values())} hang")
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure, results[rank] = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    raise RankError(f"rank {rank}: {failure}")
        return [results[rank] for rank in sorted(results)]

    def run(self, function, *args, **kwargs):
        """Calls a module-level function on every rank, and returns the results in rank order."""
        self.start(function, *args, **kwargs)
        return self.results()

    def run_on(self, ranks, function, *args):
        """As `run`, on these ranks alone, and with a short wait."""
        for rank in ranks:
            self.pipes[rank].send((function, args, {}))
        return self.results(ranks, timeout=30)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
        if self.network:
            self.network.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def prepare_fork():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore Ctrl-C
    gc.freeze()  # a full collection would copy every page that this process shares with the fork server
    # Under the default policy gloo stalls for milliseconds, with its thread spinning.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _rewrite_asserts():
    """Installs pytest's import hook, so that a failed assert in this process shows its values."""
    options = ["--noconftest", "--capture=no", "--disable-plugin-autoload", "--config-file", os.devnull]
    pytest.Config.fromdictargs({}, options)
    pytest.register_assert_rewrite(*HELPERS)


def _serve(pipe, rank, size, backend, store, timeout):
    prepare_fork()
    _rewrite_asserts()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if before_init := pipe.recv():
        before_init(rank)
    if backend == "hccl":
        torch.npu.set_device(rank)
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send((None, function(*args, **kwargs)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """Where a test runs. A test that takes an argument named `tp` runs on every rank of its group."""

    backend: str  # flashcomm's: shm, ucx, c10d or ascend
    world_size: int
    members: tuple[int, ...] | None = None  # a subgroup
    device: str = "cpu"
    hosts: str = ""  # a digit for each rank of the world, if they are on several hosts

    def __str__(self):
        ranks = "ranks" + "".join(map(str, self.members)) + "of" if self.members else ""
        return f"{self.backend}-{ranks}{self.world_size}" + (f"-on-hosts{self.hosts}" if self.hosts else "")

    @property
    def group(self):
        if self not in _groups:
            members = list(self.members or range(self.world_size))
            # The world's default group serves the default back end, so that `group=None` is tested too.
            is_default = self.requested == "auto" and not self.members
            _groups[self] = dist.group.WORLD if is_default else dist.new_group(members)
        return _groups[self]

    @property
    def requested(self):
        """What FLASHCOMM_BACKEND must be for this back end."""
        return self.backend if self.backend == "c10d" or (self.backend == "ucx" and not self.hosts) else "auto"

    @property
    def name(self):
        return self.group.group_name

    @property
    def rank(self):
        return self.group.rank()

    @property
    def size(self):
        return len(self.members) if self.members else self.world_size

    def op(self, name, *tensors, **keywords):
        """Calls an op with CPU tensors, moved to this group's device with their strides, and returns a CPU tensor."""
        moved = [self.move(tensor) for tensor in tensors]
        keywords = {key: self.move(v) if isinstance(v, torch.Tensor) else v for key, v in keywords.items()}
        return self.call(name, moved, keywords).cpu()

    def call(self, name, tensors, keywords):
        size = [self.size] if "scatter" in name else []
        return getattr(torch.ops.flashcomm, name)(*tensors, self.name, *size, **keywords)

    def move(self, tensor):
        if self.device == "cpu":
            return tensor
        storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(self.device)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def gather(self, value):
        """Every rank's value, by a route that is not flashcomm's."""
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values


_groups = {}


def run_test(module, name, kwargs):
    tp = kwargs["tp"]
    if tp.group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    os.environ["FLASHCOMM_BACKEND"] = tp.requested
    getattr(importlib.import_module(module), name)(**kwargs)


def new_group(**options):
    """The name of a new group of all ranks, already set up."""
    group = dist.new_group(**options)
    flashcomm.warmup(group)
    return group.group_name


def shm(*sizes):
    return [GroupSpec("shm", size) for size in sizes]


def c10d(*sizes):
    return [GroupSpec("c10d", size) for size in sizes]


def ucx(*sizes):
    """Over the loopback, with each rank a host of its own."""
    return [GroupSpec("ucx", size) for size in sizes]


def on_hosts(*layouts):
    """Over links between network namespaces. In "011", rank 0 is on one host and ranks 1 and 2 on another."""
    return [GroupSpec("ucx", len(layout), hosts=layout) for layout in layouts]


def subgroups(backend):
    return [GroupSpec(backend, 4, (1, 3)), GroupSpec(backend, 8, (1, 4, 6))]

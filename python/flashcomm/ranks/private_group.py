"""A process group of local ranks that exists beside the default group, or without one."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from flashcomm._ops import warmup
from flashcomm.ranks import devices
from flashcomm.ranks.processes import open_store

_environment_lock = threading.Lock()


@dataclass
class PrivateGroup:
    """One rank's membership. The ranks can leave and join again, and the group keeps its name."""

    name: str
    rank: int
    size: int
    device: torch.device
    store: int
    group: dist.ProcessGroup | None = None

    @property
    def is_joined(self) -> bool:
        """`destroy_process_group()` takes every group with it, this one too."""
        return self.group in c10d._world.pg_map

    def join(self, attempt: int) -> None:
        """Collective."""
        store, backend = open_store(self.store, str(attempt)), dist.Backend(devices.BACKENDS[self.device.type])
        options = {"timeout": c10d._get_default_timeout(backend), "pg_tag": self.name}
        with _environment(devices.LOOPBACK), devices.selected(self.device):
            # torch's public functions make no group without a default one, which is the caller's to make.
            name: Any = self.name
            group, _ = c10d._new_process_group_helper(self.size, self.rank, [], backend, store, name, **options)
            c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(self.size)}
            self.group = group
            warmup(group, device=self.device)

    def abort(self) -> None:
        """Ends a wait of another thread on an accelerator. On the CPU it ends when the peers leave."""
        if (group := self.group) is not None and self.device.type != "cpu":
            group.abort()

    def leave(self) -> None:
        if self.is_joined:
            self.abort()
            dist.destroy_process_group(self.group)
        self.group = None


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)

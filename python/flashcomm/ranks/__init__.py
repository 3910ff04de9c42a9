"""`launch`: runs a function on every rank, in processes of our own or in those of another launcher."""

import contextlib
import functools
import pickle
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from flashcomm._group import GroupLike, group_info
from flashcomm.ranks import devices, external
from flashcomm.ranks.failures import Failure, first_cause
from flashcomm.ranks.processes import Parent, Processes, open_store, store_file

_Result = TypeVar("_Result")
_CAUSE_SECONDS = 2  # how long an error that a peer's failure may have caused waits for that failure


def launch(
    function: Callable[..., _Result], *args: Any, tp: int | str = 2, device: torch.device | str = "cpu"
) -> _Result:
    """Runs `function(*args)` on `tp` new ranks of this host, and returns rank 0's result.

    Each rank has a default process group, its own device and its share of the cores. If one raises or dies, all are
    ended, and a `RuntimeError` names it. The script needs no `__main__` guard.

    If torchrun, mpirun or srun has started this process, it joins their ranks instead, and gets its own result.

    Args:
        function: Any function, even a lambda or one from a notebook. It is pickled, like `args` and the result.
        tp: The number of ranks. `"auto"` takes one for each NUMA node or accelerator, or another launcher's.
        device: `"cpu"`, `"npu"` or `"cuda"`. With an index, such as `"cuda:2"`, the ranks count up from it.
    """
    if not callable(function):
        raise TypeError(f"launch takes a function, not {type(function).__name__}")
    was_joined = dist.is_initialized()
    if external.find_job() and _has_peers(tp, device):
        result = function(*args)
        if not was_joined:
            dist.destroy_process_group()
        return result
    tp = devices.count_ranks(tp, device)
    place = devices.devices_for(tp, device), store_file(), uuid.uuid4().hex
    with contextlib.closing(Processes(tp, functools.partial(_main, *place, function, args))) as ranks:
        return _await_results(ranks, tp)[0]


def must_start_ranks(tp: int | str | None, group: GroupLike, device: torch.device | str) -> bool:
    """For a function that takes either a number of ranks or a group. If not, that group exists afterwards."""
    if tp is None:
        if group is None and not dist.is_initialized():
            raise RuntimeError(
                "there is no process group: pass tp=2 to have the other ranks started for you, "
                "or call torch.distributed.init_process_group first"
            )
        return False
    if group is None:
        return not _has_peers(tp, device)
    if tp != (size := group_info(group).size) and not devices.is_auto(tp):
        raise ValueError(f"tp is {tp!r}, but the group has {size} ranks")
    return False


def _has_peers(tp: int | str, device: torch.device | str) -> bool:
    """Whether this process is one of `tp` ranks already. If so, they are the default process group afterwards."""
    job = None if dist.is_initialized() else external.find_job()
    size = dist.get_world_size() if dist.is_initialized() else job.size if job else None
    if size is not None and size > 1 and devices.is_auto(tp):
        tp = size
    if size not in (None, 1, tp):
        where = f"{job.launcher} started" if job else "the default process group has"
        raise ValueError(f"tp is {tp!r}, but {where} {size} ranks")
    if job and size == tp:
        external.join(job, device)
    return size is not None and size == tp


def run_as_rank(rank: int, all_devices: list[torch.device], store: dist.Store, work: Callable[[], _Result]) -> _Result:
    """Makes this process one of a world of local ranks, pinned to its share of the cores, while it does `work`."""
    devices.become_rank(rank, all_devices)
    backend = devices.BACKENDS[all_devices[rank].type]
    dist.init_process_group(backend, store=store, rank=rank, world_size=len(all_devices))
    result = work()
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _main(
    all_devices: list[torch.device], store: int, prefix: str, function: Any, args: Any, rank: int, parent: Parent
) -> Any:
    result = run_as_rank(rank, all_devices, open_store(store, prefix), functools.partial(function, *args))
    return None if rank else result


def _await_results(ranks: Processes, size: int) -> dict[int, Any]:
    results: dict[int, Any] = {}
    failures: dict[int, Failure] = {}
    while len(results.keys() | failures.keys()) < size and all(each.may_be_echo for each in failures.values()):
        if (received := ranks.receive(_CAUSE_SECONDS if failures else None)) is None:
            break
        rank, _, answer = received
        if isinstance(answer, Failure):
            failures[rank] = answer
        else:
            results[rank] = pickle.loads(answer)
    if failures:
        raise first_cause(failures)
    return results

"""Runs a function on every rank: in processes of our own, or in those of torchrun."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class CommandError(Exception):
    """A failure that the user sees as one line."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def count_ranks(args: argparse.Namespace) -> int:
    """The number of ranks, once it is known that there are devices for them."""
    if under_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if args.tp not in (None, ranks):
            raise CommandError(f"--tp is {args.tp}, but torchrun started {ranks} ranks")
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        ranks = local = args.tp or 2
    if args.device != "cpu":
        found = getattr(torch, args.device).device_count() if hasattr(torch, args.device) else 0
        if found < local:
            hint = "; is torch_npu installed?" if not hasattr(torch, args.device) else ""
            raise CommandError(f"--device {args.device} needs {local} devices here, but torch finds {found}{hint}")
    return ranks


def run_ranks(ranks: int, device: str, work: Callable[..., Any], *args: Any) -> Any:
    """Calls `work(*args)` on every rank of a new world. Returns rank 0's result; under torchrun, this rank's."""
    if under_torchrun():
        try:
            return _work_in_group(int(os.environ.get("LOCAL_RANK", 0)), device, work, args)
        except RuntimeError as error:
            raise CommandError(f"rank {os.environ['RANK']}: {one_line(error)}") from error
    with tempfile.TemporaryDirectory(prefix="flashcomm-") as folder:
        return _spawn(ranks, (share_cores(ranks), device, f"{folder}/store", work, args))


def _work_in_group(local_rank: int, device: str, work: Callable[..., Any], args: tuple[Any, ...], **init: Any) -> Any:
    if device != "cpu":
        torch.get_device_module(device).set_device(local_rank)
    dist.init_process_group(_BACKENDS[device], **init)
    result = work(*args)
    dist.destroy_process_group()
    return result


def _spawn(ranks: int, job: tuple[Any, ...]) -> Any:
    context = multiprocessing.get_context("spawn")
    processes, pipes = [], {}
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank_main, args=(theirs, rank, job)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        return _collect(pipes, processes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(pipes: dict[Any, int], processes: list[Any]) -> Any:
    results = {}
    while pipes:
        ready: list[Any] = wait(list(pipes))
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                failure, results[rank] = pipe.recv()
            except EOFError:
                processes[rank].join()
                code = processes[rank].exitcode
                failure = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            if failure:
                raise CommandError(f"rank {rank}: {failure}")
    return results[0]


def _rank_main(pipe: Connection, rank: int, job: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher takes Ctrl-C, and ends the ranks
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    with contextlib.suppress(ImportError):
        import tqdm

        tqdm.tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leave behind
    try:
        pipe.send((None, work_as_rank(rank, *job)))
    except Exception as error:
        pipe.send((one_line(error), None))
    threading.Event().wait()  # leaving now would make the peers report a lost rank before the launcher reads this


def work_as_rank(
    rank: int, cores: list[list[set[int]]], device: str, store: str, work: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if cores[rank]:
        os.sched_setaffinity(0, set().union(*cores[rank]))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(cores[rank]), 1))
    init = {"store": dist.FileStore(store, len(cores)), "rank": rank, "world_size": len(cores)}
    return _work_in_group(rank, device, work, args, **init)


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def share_cores(ranks: int) -> list[list[set[int]]]:
    """Each rank's physical cores, as sets of the CPUs that share one. Empty if there are too few to go round."""
    cores: dict[tuple[int, int], set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            first_sibling = int((topology / "thread_siblings_list").read_text().replace("-", ",").split(",")[0])
        except (OSError, ValueError):
            socket, first_sibling = 0, cpu
        cores.setdefault((socket, first_sibling), set()).add(cpu)
    ordered, each = [cores[key] for key in sorted(cores)], len(cores) // ranks
    return [ordered[rank * each : (rank + 1) * each] for rank in range(ranks)]

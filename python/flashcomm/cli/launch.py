"""How a command gets its ranks."""

import argparse
import errno
from collections.abc import Callable
from typing import Any

import flashcomm
from flashcomm.ranks import devices
from flashcomm.ranks.external import find_job
from flashcomm.ranks.failures import RankError


class CommandError(Exception):
    """A failure that the user sees as one line."""


def one_line(error: BaseException) -> str:
    if isinstance(error, RankError) and error.failure.kind:
        text = f"rank {error.rank}: {error.failure.text or error.failure.kind}"
    else:
        text = str(error)
    own = error.failure.error() if isinstance(error, RankError) else error
    if isinstance(own, BrokenPipeError):
        return "standard output was closed before the end"
    advice = "; raise ulimit -n" if isinstance(own, OSError) and own.errno == errno.EMFILE else ""
    return (" ".join(text.split()) or type(error).__name__) + advice


def is_first_rank() -> bool:
    """False in all but one of the processes that another launcher has started."""
    job = find_job()
    return job is None or job.rank == 0


def count_ranks(args: argparse.Namespace) -> int:
    """The number of ranks, once it is known that there are devices for them."""
    job = find_job()
    if job and args.tp not in (None, "auto", job.size):
        started = f"{job.size} hosts have a rank each" if job.master else f"{job.launcher} started {job.size} ranks"
        raise CommandError(f"--tp is {args.tp}, but {started}")
    ranks = job.size if job else ranks_to_start(args)
    devices.devices_for(1 if job else ranks, args.device)
    return ranks


def ranks_to_start(args: argparse.Namespace) -> int:
    return max(devices.count_ranks(args.tp or "auto", args.device), 1 if args.tp else args.fewest_ranks)


def run_ranks(ranks: int, device: str, work: Callable[..., Any], *args: Any) -> Any:
    """`flashcomm.launch`, with a rank's error as a `CommandError`."""
    try:
        return flashcomm.launch(work, *args, tp=ranks, device=device)
    except RuntimeError as error:
        where = f"rank {job.rank}: " if (job := find_job()) and not isinstance(error, RankError) else ""
        raise CommandError(where + one_line(error)) from error

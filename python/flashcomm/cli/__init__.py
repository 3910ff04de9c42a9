"""The `flashcomm` command."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch.distributed as dist

import flashcomm
from flashcomm.cli import bench, check, doctor, explain, generate, hosts, serve, tune
from flashcomm.cli.launch import CommandError, is_first_rank, one_line
from flashcomm.ranks.external import find_job, meeting_of
from flashcomm.ranks.processes import fill_closed_streams


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see {self.prog} --help)")


class _Stopped(BaseException):
    """By the signal that is its argument."""


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    try:
        with _stop_on_signals(), meeting_of(job) if (job := find_job()) else contextlib.nullcontext() as meeting:
            if sys.stdout is None:
                raise CommandError("standard output is closed")
            args = _parser().parse_args(argv)
            if meeting and (
                args.run is doctor.run or (args.run is explain.run and args.link != "measured")
            ):  # each process runs these alone
                meeting.is_over = True
            elif meeting:  # now, so that the others can report an error however long rank 0 takes to fetch a model
                meeting.connect()
            with hosts.meeting_of(args):
                status = args.run(args)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Stopped as stop:
        _last_words(f"stopped by {signal.Signals(stop.args[0]).name}")
        return 128 + stop.args[0]
    except (CommandError, ImportError, OSError, ValueError, dist.DistError) as error:
        is_torchruns = "TORCHELASTIC_RUN_ID" in os.environ
        if is_torchruns and os.environ.get("LOCAL_RANK", "0") != "0" and not dist.is_initialized():
            time.sleep(15)  # the host's first rank knows the fault too; torchrun ends this one when that has said so
        _last_words(f"error: {one_line(error)}")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="flashcomm", description="Tensor-parallel LLM inference.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"flashcomm {flashcomm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, serve, explain, bench, tune, check, doctor):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[None]:
    """So that the ranks are gone by the time that the command is. Of another launcher's ranks, only one speaks."""

    def stop(number: int, frame: object) -> NoReturn:
        raise _Stopped(number)

    takes_signals = threading.current_thread() is threading.main_thread() and is_first_rank()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if takes_signals and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _last_words(text: str) -> None:
    for stream, line in ((sys.stdout, ""), (sys.stderr, f"flashcomm: {text}\n")):
        try:
            if stream is not None:
                stream.write(line)
                stream.flush()
        except OSError:  # Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

"""The flags with which one command on each host takes the place of a launcher. They have torchrun's names."""

import argparse
import contextlib
from collections.abc import Iterator

from flashcomm._compare import check_same
from flashcomm._group import group_info
from flashcomm.cli import arguments
from flashcomm.cli.answer import note
from flashcomm.cli.launch import CommandError
from flashcomm.hf.requirements import import_transformers
from flashcomm.ranks import external
from flashcomm.ranks.devices import MOST_RANKS

_port = arguments.whole_number(1, 65535)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the command on each, and on the first one first.")
    group.add_argument("--nnodes", type=arguments.whole_number(2, MOST_RANKS), metavar="N", help="how many there are")
    rank = arguments.whole_number(0, MOST_RANKS - 1)
    group.add_argument("--node-rank", type=rank, metavar="N", help="this one's number; the first is 0")
    group.add_argument("--master-addr", type=str.strip, metavar="ADDRESS[:PORT]", help="that of the first")
    group.add_argument("--master-port", type=_port, metavar="N", help=f"default: {external.DEFAULT_PORT}")
    about = "the network interface (default: the one that reaches the first host)"
    group.add_argument("--interface", type=str.strip, metavar="NAME", help=about)
    about = "how long to try to reach the first host (default: %(default)s)"
    group.add_argument("--wait", type=arguments.whole_number(1, 86400), default=10, metavar="SECONDS", help=about)


@contextlib.contextmanager
def meeting_of(args: argparse.Namespace) -> Iterator[None]:
    """Within it, this process is one of the hosts that the flags describe, if they describe any."""
    names = "nnodes", "node_rank", "master_addr"
    if all(getattr(args, name, None) is None for name in (*names, "master_port", "interface")):
        yield
        return
    if missing := [name for name in names if getattr(args, name) in (None, "")]:
        raise CommandError(f"across hosts, --{missing[0].replace('_', '-')} must be given too")
    if job := external.find_job():
        raise CommandError(f"--nnodes takes the place of a launcher, but {job.launcher} started this process")
    if args.node_rank >= args.nnodes:
        raise CommandError(
            f"--node-rank is {args.node_rank}, but {args.nnodes} hosts count from 0 to {args.nnodes - 1}"
        )
    address, port = args.master_addr, args.master_port or external.DEFAULT_PORT
    if address.count(":") == 1:
        address, _, text = address.partition(":")
        try:
            port = _port(text)
        except argparse.ArgumentTypeError as error:
            raise CommandError(f"the port in --master-addr: {error}") from None
    master = external.Master(address, port, args.interface or "", args.wait)
    with external.given_job(external.Job("--nnodes", args.node_rank, args.nnodes, False, master)) as meeting:
        note(
            f"{'Reaching the first host' if args.node_rank else 'Waiting for the other hosts'} at {address}:{port} ..."
        )
        meeting.connect()
        yield


def note_following() -> None:
    if getattr(external.find_job(), "master", None):
        note("Loaded. This host now works for the first.")


def check_same_command(command: str, **flags: object) -> None:
    """Collective. What decides the ranks' calls, beyond what the group and the model compare by themselves."""
    own = {"the command": command, "transformers' version": import_transformers().__version__}
    own |= {f"--{name}": str(value) for name, value in flags.items()}
    check_same(own, group_info(None), "the commands", "it must be the same on all hosts")

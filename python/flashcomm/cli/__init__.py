"""The `flashcomm` command."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import torch.distributed as dist

import flashcomm
from flashcomm.cli import bench, check, doctor, explain, generate, tune
from flashcomm.cli.launch import CommandError, one_line, under_torchrun


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="flashcomm", description="Tensor-parallel LLM inference.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"flashcomm {flashcomm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, explain, bench, tune, check, doctor):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    try:
        args = parser.parse_args(argv)
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except (CommandError, ImportError, OSError, ValueError) as error:
        if under_torchrun() and os.environ.get("LOCAL_RANK", "0") != "0" and not dist.is_initialized():
            time.sleep(
                15
            )  # all ranks find the same fault in the input; torchrun ends this one once the first has said so
        print(f"flashcomm: error: {one_line(error)}", file=sys.stderr)
        return 2

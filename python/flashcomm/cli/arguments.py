"""Argument types, and the arguments that several commands share."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from flashcomm._text import read_text
from flashcomm.config import Config
from flashcomm.ranks.devices import MOST_RANKS, is_auto

_Item = TypeVar("_Item")
DTYPES = ("float32", "bfloat16", "float16")
_SETTINGS = {
    "fc1": ("auto|on|off", "shard the prefill by token (default: auto)"),
    "fusion": ("auto|on|off", "fuse matmuls with collectives (default: auto)"),
    "quantization": ("w8a8_dynamic|int4", "int8 weights and activations, or 4-bit weights (default: none)"),
    "ep_size": ("N", "deal the experts out to N sets of ranks (default: 1)"),
    "wire": ("exact|int8", "the form in which partial results cross a link (default: exact)"),
    "overlap": ("auto|on|off", "send one part of a prefill while computing another (default: auto)"),
    "shares": ("auto|even|A,B", "each rank's part of the weights (default: auto across hosts, otherwise even)"),
    "graph": ("on|off", "capture the decode step as a device graph (default: off)"),
}


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise argparse.ArgumentTypeError(f"'{text}' is not one of {', '.join(choices)}")
        return text.strip().lower()

    return parse


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def count(highest: int) -> Callable[[str], int]:
    """A positive number, which may end in K or M (or KB or MB) for 1024 or 1024 * 1024."""

    def parse(text: str) -> int:
        digits = text.strip().lower().removesuffix("b")
        unit = {"k": 1 << 10, "m": 1 << 20}.get(digits[-1:], 1)
        return whole_number(1, highest // unit)(digits[:-1] if unit > 1 else text) * unit

    return parse


def list_of(item: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    return lambda text: list(dict.fromkeys(item(part) for part in text.strip().strip(",").split(",")))


def output_file(text: str) -> Path:
    """Checked at once, so that a long run is not lost to a mistyped path."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write '{text}': it must be a file in a folder that you can write to")
    return path


def _rank_count(text: str) -> int | str:
    try:
        return "auto" if is_auto(text) else whole_number(1, MOST_RANKS)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def add_ranks(parser: argparse.ArgumentParser, fewest: int = 2) -> None:
    """`fewest` bounds the default: a command that examines the split has nothing to say of one rank."""
    about = "ranks; auto is those that a launcher started, or one for each NUMA node or accelerator (default: auto"
    about += f", but at least {fewest})" if fewest > 1 else ")"
    parser.add_argument("--tp", type=_rank_count, metavar="N|auto", help=about)
    parser.set_defaults(fewest_ranks=fewest)
    devices = one_of(("cpu", "npu", "cuda"))
    parser.add_argument("--device", type=devices, default="cpu", metavar="cpu|npu|cuda", help="default: cpu")


def add_model(
    parser: argparse.ArgumentParser, *settings: str, optional: bool = False, dtype: str = "the checkpoint's"
) -> None:
    """The model, its type, and flags for some fields of `Config`. `dtype` describes the default."""
    where, nargs = "on the Hugging Face hub, a folder, or a GGUF file", "?" if optional else None
    parser.add_argument("model", metavar="MODEL", nargs=nargs, type=os.path.expanduser, help=where)
    parser.add_argument("--dtype", type=one_of(DTYPES), metavar="|".join(DTYPES), help=f"default: {dtype}")
    for name in settings:
        parser.add_argument("--" + name.replace("_", "-"), metavar=_SETTINGS[name][0], help=_SETTINGS[name][1])


def add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plan", type=_plan_file, metavar="FILE", help="a JSON object of patterns and styles")


def _plan_file(text: str) -> dict[str, str]:
    try:
        with Path(text).expanduser().open("rb") as stream:
            plan = json.loads(read_text(stream, 1 << 20, "it"))
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read '{text}': {getattr(error, 'strerror', error)}") from None
    if not isinstance(plan, dict) or not all(isinstance(style, str) for style in plan.values()):
        raise argparse.ArgumentTypeError(f"'{text}' must hold a JSON object that maps patterns to styles")
    return plan


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    help_text = "turns of each variant (default: %(default)s)"
    parser.add_argument("--rounds", type=whole_number(1, 10_000), default=default, metavar="N", help=help_text)


def config_of(args: argparse.Namespace) -> Config:
    """The environment's config, overridden by the flags."""
    given = {name: value for name in _SETTINGS if (value := getattr(args, name, None)) is not None}
    return dataclasses.replace(Config.from_env(), **given)

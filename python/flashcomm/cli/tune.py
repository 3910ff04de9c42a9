"""Measure the routes for a model on your devices, and save a profile that auto follows."""

import argparse
from pathlib import Path

import torch.distributed as dist

from flashcomm import profile
from flashcomm.bench.tune import measure
from flashcomm.cli import arguments, launch
from flashcomm.models.loading import download, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "quantization", "ep_size")
    arguments.add_ranks(parser)
    arguments.add_rounds(parser, 7)
    tokens = arguments.list_of(arguments.count(1 << 20))
    parser.add_argument("--tokens", type=tokens, metavar="A,B", help="default: 1,8,32,128,512; off the CPU, up to 8K")
    where = "default: the file that FLASHCOMM_PROFILE names, or one in ~/.config/flashcomm"
    parser.add_argument("--output", type=arguments.output_file, metavar="FILE", help=where)


def run(args: argparse.Namespace) -> int:
    ranks, args.config = launch.count_ranks(args), arguments.config_of(args)
    if ranks == 1:
        raise ValueError("one rank sends nothing, so there is nothing to tune")
    args.tokens = args.tokens or [1, 8, 32, 128, 512, *([] if args.device == "cpu" else [2048, 8192])]
    read_config(args.model)
    args.model = str(download(args.model))
    launch.run_ranks(ranks, args.device, _tune, args)
    return 0


def _tune(args: argparse.Namespace) -> None:
    result = measure(args)
    if dist.get_rank() != 0:
        return
    chosen = profile.chosen_path()
    followed = chosen if isinstance(chosen, Path) else profile.default_path(*result[:3])
    path = args.output or followed
    profile.write(result, path)
    how = "auto follows it from now on" if chosen and path == followed else f"set FLASHCOMM_PROFILE={path} to follow it"
    print(f"\nSaved {path}; {how}.", flush=True)

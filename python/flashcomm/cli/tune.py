"""Measure the routes for a model on your devices, and save a profile that auto follows."""

import argparse

import torch
import torch.distributed as dist

import flashcomm
from flashcomm import profile
from flashcomm._group import current_device
from flashcomm._native import device_name
from flashcomm.bench.tune import measure
from flashcomm.cli import arguments, launch
from flashcomm.cli.prompt import context_of
from flashcomm.hf.loading import download, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "quantization", "ep_size", "wire")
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
    limit = context_of(read_config(args.model))
    if args.tokens and max(args.tokens) > limit:
        raise ValueError(f"--tokens has {max(args.tokens)}, which does not fit the model's context of {limit}")
    usual = [1, 8, 32, 128, 512, *([] if args.device == "cpu" else [2048, 8192])]
    args.tokens = args.tokens or sorted({min(tokens, limit) for tokens in usual})
    args.model = str(download(args.model))
    launch.run_ranks(ranks, args.device, _tune, args)
    return 0


def _tune(args: argparse.Namespace) -> None:
    device = current_device(args.device)
    flashcomm.warmup(device=device)
    backend = flashcomm.explain("all_reduce", torch.empty(1, 1, device=device)).routes["all_reduce"].backend
    empty = profile.Profile(device_name(device), backend, dist.get_world_size(), None, [])
    followed = profile.followed_path(*empty[:3])
    path = args.output or followed or profile.default_path(*empty[:3])
    if dist.get_rank() == 0:
        profile.check_destination(path)

    result = measure(args, empty)
    if dist.get_rank() == 0:
        profile.write(result, path)
        how = "auto follows it" if path == followed else f"set FLASHCOMM_PROFILE={path.resolve()} to follow it"
        print(f"\nSaved {path}; {how}.", flush=True)

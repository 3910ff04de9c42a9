"""Say how a model would be split, what each rank would hold, and which routes it would take. Reads no weights."""

import argparse
import copy
import logging
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from flashcomm._group import GroupInfo
from flashcomm.cli import arguments, launch
from flashcomm.context import FC1Context
from flashcomm.hf.loading import skeleton
from flashcomm.hf.report import decoder_in, describe_blocks, describe_fast_route, summarize
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.split_model import shard_model
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.reader import Reader
from flashcomm.routes import planned_calls, without_fc1

_BACKENDS = {
    "cpu": "shm if the ranks share a host, and otherwise ucx or c10d",
    "npu": "ascend",
    "cuda": "c10d",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fc1", "fusion", "quantization", "ep_size", "wire", "overlap")
    arguments.add_ranks(parser)
    arguments.add_plan(parser)
    tokens = arguments.count(1 << 30)
    parser.add_argument("--tokens", type=tokens, default=512, metavar="N", help="of the prefill (default: 512)")


def run(args: argparse.Namespace) -> int:
    import_transformers().logging.set_verbosity_error()
    is_for_elsewhere = args.tp is None and not hasattr(torch, args.device)  # a host with no NPU can explain one
    config, ranks = arguments.config_of(args), args.fewest_ranks if is_for_elsewhere else launch.ranks_to_start(args)
    whole = skeleton(args.model, args.dtype, plan=args.plan)
    # The layers ask their group for nothing but a tuned profile, so one that cannot communicate will do.
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    logging.getLogger("flashcomm").disabled = True  # the report says the same
    sizes: list[int] = []
    for rank in reversed(range(ranks)):
        model = copy.deepcopy(whole)
        tp = GroupInfo(dist.group.WORLD.group_name, rank, ranks, args.device)  # type: ignore[union-attr]
        shard_model(model, Splitter(tp, config, Reader()), args.plan)
        sizes.insert(0, _bytes(model))

    dtype, decoder = str(whole.dtype).removeprefix("torch."), decoder_in(model)
    print(f"{type(whole).__name__} ({whole.config.model_type}) in {dtype}, on {ranks} rank{'s' * (ranks > 1)}")
    if not decoder._report.is_tested:
        print(f"flashcomm has not been tested on this kind of model; run flashcomm check MODEL --tp {ranks}")
    _section("Blocks", summarize(describe_blocks(model)))
    shares = [f"rank {rank}: {_show(size)} ({size / _bytes(whole):.0%})" for rank, size in enumerate(sizes)]
    _section("Memory for weights", [f"unsharded: {_show(_bytes(whole))}", *shares])
    routes = [f"back end: {_BACKENDS[args.device]}; fusion is {config.fusion}"]
    cases = [(f"a prefill of {args.tokens} tokens", args.tokens), ("a decode step", 1)]
    for title, tokens in cases:
        ctx = decoder.context_for((1, tokens), tokens > 1, args.device)
        fc1_is_asked = config.fc1 != "auto" or config.fc1_min_tokens is not None
        overlap, why = decoder.overlap_for(ctx.shape, args.device)
        if args.device == "cpu" and (config.overlap == "auto" if overlap else ctx.enabled and not fc1_is_asked):
            routes += _calls(
                f"{title} on shm", model, without_fc1(ctx, "it gains nothing where the ranks share memory")
            )
            title += " across hosts"
        routes += _calls(title, model, without_fc1(ctx, f"the pass is cut into parts: {why}") if overlap else ctx)
    _section("Routes", routes + summarize(describe_fast_route(model, args.device)))
    dist.destroy_process_group()
    return 0


def _calls(title: str, model: Any, ctx: FC1Context) -> list[str]:
    ops = Counter(call.op for _, _, call in planned_calls(model, ctx))
    counts = ", ".join(f"{count} x {op}" for op, count in ops.items())
    return [f"{title}: FC1 {'on' if ctx.enabled else 'off'} ({ctx.reason})", f"  {counts}"]


def _section(title: str, lines: list[str]) -> None:
    print(f"\n{title}", *lines, sep="\n  ")


def _bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))


def _show(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"

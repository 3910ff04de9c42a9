"""Say how a model would be split, what each rank would hold, and whether more hosts would pay. Reads no weights."""

import argparse
import copy
import logging
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from flashcomm._compare import check_same
from flashcomm._group import GroupInfo, group_info
from flashcomm.bench import prediction
from flashcomm.bench.prediction import Link, Work
from flashcomm.cli import arguments, hosts, launch
from flashcomm.config import Config
from flashcomm.context import FC1Context
from flashcomm.hf.loading import skeleton
from flashcomm.hf.report import decoder_in, describe_blocks, describe_fast_route, summarize
from flashcomm.hf.requirements import import_transformers
from flashcomm.hf.shares import weight_bytes
from flashcomm.hf.split_model import shard_model
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.reader import Reader
from flashcomm.quantization import UNQUANTIZED, W8A8_DYNAMIC, W8A8_STATIC, Scheme
from flashcomm.ranks.capacity import show_bytes
from flashcomm.ranks.external import find_job
from flashcomm.routes import planned_calls, without_fc1

_BACKENDS = {
    "cpu": "shm if the ranks share a host, and otherwise ucx or c10d",
    "npu": "ascend",
    "cuda": "c10d",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fc1", "fusion", "quantization", "ep_size", "wire", "overlap", "shares")
    arguments.add_ranks(parser)
    arguments.add_plan(parser)
    tokens = arguments.count(1 << 30)
    parser.add_argument("--tokens", type=tokens, default=512, metavar="N", help="of the prefill (default: 512)")
    about = "between hosts, such as 100mbit or 1gbit,10gbit (default: 1gbit, or with --nnodes measured)"
    parser.add_argument("--link", type=_link, metavar="RATE|measured", help=about)
    about = "of a link that is given, in microseconds (default: %(default)s)"
    parser.add_argument("--latency", type=arguments.whole_number(0, 10**6), default=60, metavar="N", help=about)
    about = "the bytes that a given link passes at once after a pause, if it is shaped (default: none)"
    parser.add_argument("--burst", type=arguments.count(1 << 30), default=0, metavar="N", help=about)
    hosts.add_arguments(parser)


def _link(text: str) -> str | list[float]:
    """The word, or bytes a second."""
    if text.strip().lower() in ("measured", "measure"):
        return "measured"
    found = [
        re.fullmatch(r"\s*(\d+\.?\d*)\s*([mg])(?:b(?:it|ps|e)?(?:/s)?)?\s*", part, re.I) for part in text.split(",")
    ]
    if not all(each and float(each[1]) > 0 and not re.search("[MG]B(?![iIpPeE])", each[0]) for each in found):
        raise argparse.ArgumentTypeError(f"'{text}' is not a rate in bits such as 100mbit or 2.5gbit, or measured")
    return [float(each[1]) * {"m": 1e6, "g": 1e9}[each[2].lower()] / 8 for each in found if each]


def run(args: argparse.Namespace) -> int:
    import_transformers().logging.set_verbosity_error()
    is_measured = args.link == "measured" or bool(args.nnodes and args.link is None)
    if is_measured and not find_job():
        raise launch.CommandError("to measure a link, run this on each host, with --nnodes or under a launcher")
    if args.nnodes and not is_measured:
        raise launch.CommandError("--nnodes measures the link; for a given --link, run this on one host, with --tp")
    is_for_elsewhere = args.tp is None and not hasattr(torch, args.device)  # a host with no NPU can explain one
    config, ranks = arguments.config_of(args), args.fewest_ranks if is_for_elsewhere else launch.ranks_to_start(args)
    ranks = launch.count_ranks(args) if is_measured else ranks
    whole = skeleton(args.model, args.dtype, plan=args.plan)
    # The layers ask their group for nothing but a tuned profile, so one that cannot communicate will do.
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    logging.getLogger("flashcomm").disabled = True  # the report says the same
    sizes: list[int] = []
    for rank in reversed(range(ranks)):
        tp = GroupInfo(dist.group.WORLD.group_name, rank, ranks, args.device)  # type: ignore[union-attr]
        shard_model(model := copy.deepcopy(whole), Splitter(tp, config, Reader()), args.plan)
        sizes.insert(0, weight_bytes(model))
    speaks = not is_measured or launch.is_first_rank()
    if speaks:
        _describe(whole, model, sizes, config, args)
    calls = planned_calls(model, without_fc1(decoder_in(model).context_for((1, 1), False, args.device), ""))
    sums = max(sum("reduce" in call.op for _, _, call in calls), 1)
    dist.destroy_process_group()
    if args.device == "cpu" and ranks > 1:
        predict = partial(
            prediction.report, Work.of(whole, sum(sizes), sums), _scheme_of(model), whole, args.tokens, sizes
        )
        if is_measured:
            lines = launch.run_ranks(ranks, "cpu", _measure, predict, type(whole).__name__, config, args.tokens)
        else:
            rates = args.link or [1e9 / 8]
            lines = predict([Link(rate * prediction.PAYLOAD, args.latency / 1e6, args.burst) for rate in rates])
        if speaks:
            _section(f"Prediction for {ranks} hosts{' like this one' * (not is_measured)}, against one", lines)
    return 0


def _measure(predict: Callable[[None], list[str]], model: str, config: Config, tokens: int) -> list[str]:
    hosts.check_same_command("explain")
    given = {"the model": model, "--tokens": str(tokens), **{name: str(value) for name, value in vars(config).items()}}
    check_same(given, group_info(None), "the commands", "it must be the same on all hosts")
    return predict(None)


def _describe(whole: Any, model: Any, sizes: list[int], config: Config, args: argparse.Namespace) -> None:
    """`model` is rank 0's."""
    ranks = len(sizes)
    dtype, decoder = str(whole.dtype).removeprefix("torch."), decoder_in(model)
    print(f"{type(whole).__name__} ({whole.config.model_type}) in {dtype}, on {ranks} rank{'s' * (ranks > 1)}")
    if not decoder._report.is_tested:
        print(f"flashcomm has not been tested on this kind of model; run flashcomm check MODEL --tp {ranks}")
    _section("Blocks", summarize(describe_blocks(model)))
    shares = [f"rank {rank}: {show_bytes(size)} ({size / weight_bytes(whole):.0%})" for rank, size in enumerate(sizes)]
    _section("Memory for weights", [f"unsharded: {show_bytes(weight_bytes(whole))}", *shares])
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


def _scheme_of(model: Any) -> Scheme:
    """That of most of its layers, or one as fast that needs no calibration."""
    schemes = Counter(vars(each).get("_scheme") for each in decoder_in(model).stack().modules())
    usual = next((scheme for scheme, _ in schemes.most_common() if scheme), UNQUANTIZED)
    return W8A8_DYNAMIC if usual is W8A8_STATIC else usual


def _calls(title: str, model: Any, ctx: FC1Context) -> list[str]:
    ops = Counter(call.op for _, _, call in planned_calls(model, ctx))
    counts = ", ".join(f"{count} x {op}" for op, count in ops.items())
    return [f"{title}: FC1 {'on' if ctx.enabled else 'off'} ({ctx.reason})", f"  {counts}"]


def _section(title: str, lines: list[str]) -> None:
    print(f"\n{title}", *lines, sep="\n  ")

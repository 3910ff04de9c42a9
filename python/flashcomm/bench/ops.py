"""`flashcomm bench ops`: the all-reduce alone, and the fused ops."""

import argparse
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

import flashcomm
from flashcomm import _ops
from flashcomm._group import current_device
from flashcomm.bench.baselines import torch_baselines
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, Variant
from flashcomm.bench.workload import Workload

LOCAL = "local fp32 F.linear"


def measure(args: argparse.Namespace, report: Report, others: Mapping[str, Variant] | None = None) -> None:
    """`others` are baselines besides torch's own."""
    timer = Timer(current_device(args.device), args.rounds)
    flashcomm.warmup(device=timer.device)
    route = flashcomm.explain("all_reduce", torch.empty(1, 1, device=timer.device)).routes["all_reduce"]
    report.note(f"{dist.get_world_size()} ranks of {torch.get_num_threads()} thread(s), on {route.backend}.")
    baselines = {} if args.no_peers else {**torch_baselines(timer.device), **(others or {})}
    with torch.no_grad():
        for size in args.sizes if "all_reduce" in args.ops else ():
            _all_reduce_alone(size, baselines, timer, report)
        for op, (k, n), tokens in itertools.product(args.ops, args.shapes, args.tokens):
            if op != "all_reduce":
                variants = _fused_variants(op, tokens, k, n, args.dtypes, baselines, timer)
                timings = timer.compare(f"{op}, {tokens} tokens", variants)
                report.add(f"{op}, K {k}, N {n}", f"{tokens} tokens", timings, LOCAL)


def _all_reduce_alone(size: int, baselines: Mapping[str, Variant], timer: Timer, report: Report) -> None:
    ranks = dist.get_world_size()
    pattern = (torch.arange(max(size // 4, 1)) % 251).float()[None].to(timer.device)
    x = pattern * (dist.get_rank() + 1)
    group = flashcomm.build_context(0).group_name
    ours = partial(_ops.all_reduce, x, group)
    variants, total = {"flashcomm": Variant(ours)}, pattern * (ranks * (ranks + 1) // 2)
    timer.require("flashcomm", torch.equal(ours(), total))
    for name, baseline in {"flashcomm, in place": Variant(_ops.all_reduce_), **baselines}.items():
        buffer = x.clone()
        arguments: list[Any] = [buffer, group] if baseline.run is _ops.all_reduce_ else [buffer]
        baseline.run(*arguments)
        timer.require(name, torch.equal(buffer, total))
        buffer.zero_()  # zeros stay finite
        variants[name] = Variant(partial(baseline.run, *arguments), baseline.setting)
    case = f"{size} B" if size % 1024 else f"{size >> 10} KB" if size % (1 << 20) else f"{size >> 20} MB"
    report.add("all_reduce alone, fp32", case, timer.compare(f"all_reduce of {case}", variants), "flashcomm")


def _fused_variants(
    op: str, tokens: int, k: int, n: int, dtypes: list[str], baselines: Mapping[str, Variant], timer: Timer
) -> dict[str, Variant]:
    loads = {dtype: Workload(op, tokens, k, n, dtype, timer.device) for dtype in dtypes}
    first = loads[dtypes[0]]
    checked = [
        (f"flashcomm {dtype}, fusion {fusion}", load, Variant(load.caller(fusion=fusion)))
        for dtype, load in loads.items()
        for fusion in ("on", "off", "auto")
    ]
    for name, baseline in baselines.items() if op == "mm_all_reduce" else ():
        checked.append((f"fp32 F.linear + {name}", first, Variant(_then(first, baseline.run), baseline.setting)))
    for name, load, variant in checked:
        timer.require(name, load.is_right(variant.run()))
    local = Variant(lambda: linear(first.x, first.next_weight()))
    return {LOCAL: local} | {name: variant for name, _, variant in checked}


def _then(load: Workload, all_reduce: Callable[[Tensor], object]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        all_reduce(y := linear(load.x, load.next_weight()))
        return y

    return run

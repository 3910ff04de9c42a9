"""`flashcomm bench ops`: the all-reduce alone, and the fused ops."""

import argparse
import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

import flashcomm
from flashcomm._group import current_device
from flashcomm.bench.peers import Peer, all_reduce_peers
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Contender, Stopwatch
from flashcomm.bench.workload import Workload

LOCAL = "local fp32 F.linear"


def measure(args: argparse.Namespace, report: Report) -> None:
    watch = Stopwatch(current_device(args.device), args.rounds)
    flashcomm.warmup(device=watch.device)
    route = flashcomm.explain("all_reduce", torch.empty(1, 1, device=watch.device)).routes["all_reduce"]
    report.note(f"{dist.get_world_size()} ranks of {torch.get_num_threads()} thread(s), on {route.backend}.")
    peers = {} if args.no_peers else all_reduce_peers(watch, report, route.backend == "shm")
    with torch.no_grad():
        for size in args.sizes if "all_reduce" in args.ops else ():
            _all_reduce_alone(size, peers, watch, report)
        for op, (k, n), tokens in itertools.product(args.ops, args.shapes, args.tokens):
            if op != "all_reduce":
                contenders = _fused_contenders(op, tokens, k, n, args.dtypes, peers, watch)
                timings = watch.compare(f"{op}, {tokens} tokens", contenders)
                report.add(f"{op}, K {k}, N {n}", f"{tokens} tokens", timings, LOCAL)


def _all_reduce_alone(size: int, peers: Mapping[str, Peer], watch: Stopwatch, report: Report) -> None:
    ranks = dist.get_world_size()
    pattern = (torch.arange(max(size // 4, 1)) % 251).float()[None].to(watch.device)
    x = pattern * (dist.get_rank() + 1)
    ours = partial(torch.ops.flashcomm.all_reduce.default, x, flashcomm.build_context(0).group_name)
    contenders, total = {"flashcomm": Contender(ours)}, pattern * (ranks * (ranks + 1) // 2)
    watch.require("flashcomm", torch.equal(ours(), total))
    for name, peer in peers.items():
        peer.all_reduce(buffer := x.clone())
        watch.require(name, torch.equal(buffer, total))
        contenders[name] = Contender(partial(peer.all_reduce, buffer.zero_()), peer.setting)  # zeros stay finite
    case = f"{size} B" if size % 1024 else f"{size >> 10} KB" if size % (1 << 20) else f"{size >> 20} MB"
    report.add("all_reduce alone, fp32", case, watch.compare(f"all_reduce of {case}", contenders), "flashcomm")


def _fused_contenders(
    op: str, tokens: int, k: int, n: int, dtypes: list[str], peers: Mapping[str, Peer], watch: Stopwatch
) -> dict[str, Contender]:
    loads = {dtype: Workload(op, tokens, k, n, dtype, watch.device) for dtype in dtypes}
    first = loads[dtypes[0]]
    checked = [
        (f"flashcomm {dtype}, fusion {fusion}", load, Contender(load.caller(fusion=fusion)))
        for dtype, load in loads.items()
        for fusion in ("on", "off", "auto")
    ]
    for name, peer in peers.items() if op == "mm_all_reduce" else ():
        checked.append((f"fp32 F.linear + {name}", first, Contender(_then(first, peer.all_reduce), peer.setting)))
    for name, load, contender in checked:
        watch.require(name, load.is_right(contender.run()))
    local = Contender(lambda: linear(first.x, first.next_weight()))
    return {LOCAL: local} | {name: contender for name, _, contender in checked}


def _then(load: Workload, all_reduce: Callable[[Tensor], object]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        all_reduce(y := linear(load.x, load.next_weight()))
        return y

    return run

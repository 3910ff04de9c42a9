"""`flashcomm tune`: measures every choice that `auto` makes for one model."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

import flashcomm
from flashcomm._native import _C
from flashcomm.bench.model import is_int8, prompt_for, time_generate, with_routes
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, Variant
from flashcomm.bench.workload import Workload
from flashcomm.context import default_min_tokens
from flashcomm.profile import Profile, TunedRoute

_CHUNKS = (2, 4, 8, 16)
_WORTHWHILE = 0.99  # a smaller gain than this is taken for noise


def measure(args: argparse.Namespace, profile: Profile) -> Profile:
    """Fills in an empty profile."""
    model = flashcomm.from_pretrained(args.model, config=args.config, dtype=args.dtype, device=args.device)
    timer, report = Timer(model.device, args.rounds), Report()
    dtype = "int8" if is_int8(model) else str(model.dtype).removeprefix("torch.")
    with torch.no_grad():
        for (op, k, n), tokens in itertools.product(_matmuls(model), args.tokens):
            profile.routes.append(_best_route(TunedRoute(op, dtype, k, n, tokens, False), profile, timer, report))
        _follow(profile, timer)
        return profile._replace(fc1_min_tokens=_fc1_threshold(model, args.tokens, timer, report))


def _follow(profile: Profile, timer: Timer) -> None:
    _C.retune(flashcomm.build_context(0).group_name, str(timer.device), profile)


def _matmuls(model: Any) -> list[tuple[str, int, int]]:
    """Each op that the model's layers call, with the K and N of the whole matmul."""
    found = set()
    for layer in model.modules():
        if isinstance(layer, flashcomm.RowParallelLinear) and layer.shard_sizes:
            found |= {(op, sum(layer.shard_sizes), len(layer.weight)) for op in ("mm_all_reduce", "mm_reduce_scatter")}
        elif isinstance(layer, flashcomm.ColumnParallelLinear) and layer.shard_sizes and not layer.gather_output:
            found.add(("all_gather_mm", layer.weight.shape[1], sum(layer.shard_sizes)))
    return sorted(found)


def _candidates(unfused: TunedRoute, backend: str, load: Workload) -> Iterator[tuple[str, TunedRoute]]:
    yield "unfused", unfused
    fused = unfused._replace(fused=True)
    if backend == "c10d":
        yield from ((f"fused, {chunks} chunks", fused._replace(chunks=chunks)) for chunks in _CHUNKS)
    elif backend == "ascend":
        for mode in ("aiv", "ccu") if unfused.op != "mm_all_reduce" else ():  # `auto` leaves the AI CPU alone
            if load.route(fusion="on", comm_mode=mode).comm_mode == mode:
                yield f"fused, {mode}", fused._replace(comm_mode=mode)
    elif load.route(fusion="on").fused:
        yield "fused", fused


def _best_route(unfused: TunedRoute, profile: Profile, timer: Timer, report: Report) -> TunedRoute:
    op, dtype, k, n, tokens, *_ = unfused
    my_k, my_n = (k, n // profile.group_size) if op == "all_gather_mm" else (k // profile.group_size, n)
    load = Workload(op, tokens, my_k, max(my_n, 1), dtype, timer.device)

    @contextlib.contextmanager
    def following(route: TunedRoute) -> Iterator[None]:
        _follow(profile._replace(routes=[route]), timer)
        yield

    routes = dict(_candidates(unfused, profile.backend, load))
    variants = {name: Variant(load.caller(), partial(following, route)) for name, route in routes.items()}
    for name, variant in variants.items():
        with variant.setting():
            timer.require(f"{op}, {name},", load.is_right(variant.run()))
    timings = timer.compare(f"{op}, {tokens} tokens", variants)
    report.add(f"{op}, K {k}, N {n}", f"{tokens} tokens", timings, "unfused")
    return routes[min(timings, key=lambda name: timings[name].median)]


def _fc1_threshold(model: Any, token_counts: list[int], timer: Timer, report: Report) -> int | None:
    variants = {f"FC1 {fc1}": with_routes(model, fc1, "auto") for fc1 in ("off", "on")}
    longest, ratios = model.config.get_text_config().max_position_embeddings - 1, {}
    for tokens in sorted({min(tokens, longest) for tokens in token_counts} - {1}):
        prefill = partial(time_generate, prompt_for(model, 1, tokens), 1)
        timings = {name: both[0] for name, both in timer.interleave("prefill", variants, prefill).items()}
        report.add("prefill", f"{tokens} tokens", timings, "FC1 off")
        ratios[tokens] = timings["FC1 on"].median / timings["FC1 off"].median
    on_shm = next(iter(flashcomm.explain(model).routes.values())).backend == "shm"
    return best_threshold(ratios, None if on_shm else default_min_tokens(timer.device.type))


def best_threshold(ratios: Mapping[int, float], default: int | None) -> int | None:
    """Where to switch FC1 on, given its time over that without it at each length.

    If it gains nowhere, the default still holds for the longer lengths, of which nothing is known.
    """
    gains = {start: sum(_WORTHWHILE - ratio for tokens, ratio in ratios.items() if tokens >= start) for start in ratios}
    best = max(gains, key=lambda start: gains[start], default=None)
    if best is not None and gains[best] > 0:
        return best
    return None if default is None else max(default, max(ratios, default=0) + 1)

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
from flashcomm.bench.model import is_int8, prompt_for, time_generate, with_settings
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, Timing, Variant
from flashcomm.bench.workload import Workload
from flashcomm.context import default_min_tokens
from flashcomm.hf.schedule import CPU_MIN_TOKENS
from flashcomm.profile import Profile, TunedRoute

_CHUNKS = (2, 4, 8, 16)
_WORTHWHILE = 0.97  # a smaller gain than this is taken for noise, however steady the timings


def measure(args: argparse.Namespace, profile: Profile) -> Profile:
    """Fills in an empty profile."""
    model = flashcomm.from_pretrained(args.model, config=args.config, dtype=args.dtype, device=args.device)
    timer, report = Timer(model.device, args.rounds), Report()
    dtype = "int8" if is_int8(model) else str(model.dtype).removeprefix("torch.")
    with torch.no_grad():
        for (op, k, n), tokens in itertools.product(_matmuls(model), args.tokens):
            unfused = TunedRoute(op, dtype, k, n, tokens, False, wire="exact" if "gather" in op else args.config.wire)
            profile.routes.append(_best_route(unfused, profile, timer, report))
        _follow(profile, timer)
        return _with_thresholds(profile, model, args.tokens, timer, report)


def _follow(profile: Profile, timer: Timer) -> None:
    _C.retune(flashcomm.build_context(0).group_name, str(timer.device), profile)


def _matmuls(model: Any) -> list[tuple[str, int, int]]:
    """Each op that the model's layers call, with the K and N of the whole matmul."""
    found = set()
    for layer in model.modules():
        if isinstance(layer, flashcomm.RowParallelLinear) and layer.shard_sizes:
            found |= {(op, sum(layer.shard_sizes), len(layer.weight)) for op in ("mm_all_reduce", "mm_reduce_scatter")}
        elif isinstance(layer, flashcomm.ColumnParallelLinear) and layer.shard_sizes and not layer.gather_output:
            found.add(("all_gather_mm", layer.in_features, sum(layer.shard_sizes)))
    return sorted(found)


def _candidates(unfused: TunedRoute, backend: str, load: Workload) -> Iterator[tuple[str, TunedRoute]]:
    yield "unfused", unfused
    fused = unfused._replace(fused=True)
    if backend in ("c10d", "ucx") or unfused.wire != "exact":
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

    _follow(profile._replace(routes=[]), timer)
    options = {} if load.gathers else {"wire": unfused.wire}
    routes = {"default": unfused._replace(fused=load.route(**options).fused)}
    routes |= {name: route for name, route in _candidates(unfused, profile.backend, load) if route != routes["default"]}
    variants = {name: Variant(load.caller(**options), partial(following, route)) for name, route in routes.items()}
    for name, variant in variants.items():
        with variant.setting():
            timer.require(f"{op}, {name},", load.is_right(variant.run()))
    timings = timer.compare(f"{op}, {tokens} tokens", variants)
    report.add(f"{op}, K {k}, N {n}", f"{tokens} tokens", timings, "default")
    fastest = min(timings, key=lambda name: timings[name].median)
    return routes[fastest if clear_ratio(timings[fastest], timings["default"]) < 1 else "default"]


def clear_ratio(timing: Timing, reference: Timing) -> float:
    """One time over another; 1 if they are within the noise: their quartiles overlap, or they are too close."""
    ratio = timing.median / reference.median
    is_steady = timing.high < reference.low or reference.high < timing.low
    return ratio if is_steady and min(ratio, 1 / ratio) < _WORTHWHILE else 1


def _with_thresholds(profile: Profile, model: Any, token_counts: list[int], timer: Timer, report: Report) -> Profile:
    settings = {"plain": ("off", "off"), "FC1": ("on", "off"), "overlap": ("off", "on")}
    variants = {name: with_settings(model, fc1=fc1, overlap=overlap) for name, (fc1, overlap) in settings.items()}
    with variants["overlap"].setting():
        if not flashcomm.explain(model, (1, 2)).overlap:
            del variants["overlap"]
    longest, timed = model.config.get_text_config().max_position_embeddings - 1, {}
    for tokens in sorted({min(tokens, longest) for tokens in token_counts} - {1}):
        prefill = partial(time_generate, prompt_for(model, 1, tokens), 1)
        timed[tokens] = {name: both[0] for name, both in timer.interleave("prefill", variants, prefill).items()}
        report.add("prefill", f"{tokens} tokens", timed[tokens], "plain")

    has_links = profile.backend != "shm"
    ratios = {tokens: clear_ratio(each["FC1"], each["plain"]) for tokens, each in timed.items()}
    fc1 = best_threshold(ratios, default_min_tokens(timer.device.type) if has_links else None)
    if "overlap" not in variants:
        return profile._replace(fc1_min_tokens=fc1)
    # A pass that is cut does not use FC1, so overlap must beat whichever would run in its place.
    rivals = {tokens: "FC1" if fc1 is not None and tokens >= fc1 else "plain" for tokens in timed}
    ratios = {tokens: clear_ratio(each["overlap"], each[rivals[tokens]]) for tokens, each in timed.items()}
    overlap = best_threshold(ratios, CPU_MIN_TOKENS if has_links and timer.device.type == "cpu" else None)
    return profile._replace(fc1_min_tokens=fc1, overlap_min_tokens=overlap)


def best_threshold(ratios: Mapping[int, float], default: int | None) -> int | None:
    """Where to switch something on, given its time over that without it at each length; None for never.

    The default stands unless another threshold is measured to be better.
    """

    def gain(start: int | None) -> float:
        return sum(1 - ratio for tokens, ratio in ratios.items() if start is not None and tokens >= start)

    beyond = None if default is None else max(default, max(ratios, default=0) + 1)  # nothing is known of longer ones
    return max([default, beyond, *sorted(ratios, reverse=True)], key=gain)

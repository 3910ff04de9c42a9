"""Compare a split model with its unsharded self; or, with no model, every op, type and mode with float64."""

import argparse
import itertools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import flashcomm
from flashcomm import _ops
from flashcomm.cli import arguments, check_model, doctor, launch

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FUSED_OPS = ("mm_reduce_scatter", "mm_all_reduce", "all_gather_mm")
_PLAIN_OPS = ("reduce_scatter", "all_reduce", "all_gather")
_TOKENS = (1, 131, 1031)
_K, _N, _ALIGN = 256, 96, 16
_ROW = "| {:<17} | {:<8} | {:<9} | {:<14} | {:<7} | {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fusion", "quantization", "ep_size", "wire", optional=True, dtype="float32")
    arguments.add_ranks(parser)
    arguments.add_plan(parser)


def run(args: argparse.Namespace) -> int:
    if args.model is not None:
        return check_model.run(args)
    if any(value is not None for value in (args.dtype, args.fusion, args.quantization, args.ep_size, args.plan)):
        raise launch.CommandError("--dtype, --fusion, --quantization, --ep-size and --plan need a MODEL to check")
    flashcomm.Config.from_env()
    return 1 if launch.run_ranks(launch.count_ranks(args), args.device, _check_all, args.device) else 0


class _Case(NamedTuple):
    op: str
    dtype: torch.dtype
    mode: str  # "plain" for a collective, "off" or "on" for fusion, or an Ascend comm_mode

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.int8 else self.dtype


def _cases(device: str) -> Iterator[_Case]:
    modes = ("off", "auto", "aiv", "ai_cpu", "ccu", "none") if device == "npu" else ("off", "on")
    yield from (_Case(op, dtype, "plain") for op in ("quantize", *_PLAIN_OPS) for dtype in _DTYPES)
    yield from (_Case(op, dtype, mode) for mode in modes for op in _FUSED_OPS for dtype in (*_DTYPES, torch.int8))


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _check_all(device: str) -> int:
    """Prints a row as each case ends, so that a hang shows where it is. Returns the number that failed."""
    for name, value in {**doctor.versions(), "ranks": f"{dist.get_world_size()} on {device}"}.items():
        _say(f"- {name}: {value}")
    _say("\n" + _ROW.format("op", "type", "mode", "route", "error", "result") + "\n" + _ROW.format(*["---"] * 6))

    logging.getLogger("flashcomm").disabled = dist.get_rank() != 0
    side = dist.new_group(backend="gloo")  # verdicts travel by a route that is not under test
    # An A5 communicator keeps one comm_mode, whereas an A2 fuses on one communicator only.
    group_per_mode = device == "npu" and torch.get_device_module(device).get_device_name().startswith("Ascend950")
    failed = total = 0
    for _, cases in itertools.groupby(_cases(device), lambda case: case.mode):
        group = dist.new_group() if group_per_mode else dist.group.WORLD
        for case in cases:
            verdicts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(verdicts, _verdict(case, group, device), group=side)
            failure, error, route = max(verdicts)
            dtype = str(case.dtype).removeprefix("torch.")
            _say(_ROW.format(case.op, dtype, case.mode, route, f"{error:.1e}", failure or "ok"))
            failed, total = failed + bool(failure), total + 1
    _say(f"\n{total - failed} of {total} cases are right. The error is relative to the largest value.")
    return failed


def _verdict(case: _Case, group: Any, device: str) -> tuple[str, float, str]:
    """What went wrong, if anything; the error; and the route."""
    try:
        if case.op == "quantize":
            return _quantize_verdict(case.dtype, device)
        errors, routes = zip(*(_run_case(case, tokens, group, device) for tokens in _TOKENS), strict=True)
    except RuntimeError as error:
        return f"FAILED: {launch.one_line(error)[:300]}", float("inf"), "-"
    # A device may round after every rank's addition; an fp32 matmul also rounds along K.
    allowed = max(torch.finfo(case.out_dtype).eps * (1 + group.size() / 2), 1e-5)
    route = routes[-1]
    how = f"{route.backend} {route.comm_mode or 'fused'}" if route.fused else f"{route.backend} unfused"
    return "" if max(errors) <= allowed else f"FAILED: above {allowed:.1e}", max(errors), how


def _quantize_verdict(dtype: torch.dtype, device: str) -> tuple[str, float, str]:
    """W8A8's rounding of activations, with an all-zero row."""
    x = (torch.randn(5, _K, generator=torch.Generator().manual_seed(0)) * torch.arange(5)[:, None]).to(dtype)
    values, scales = (part.cpu() for part in _ops.quantize(x.to(device)))
    error = float((values * scales[:, None] - x).abs().max() / x.abs().max())
    return "" if error <= 1 / 127 else "FAILED: above one step", error, "local"


def _run_case(case: _Case, tokens: int, group: Any, device: str) -> tuple[float, flashcomm.Route]:
    rank, size = group.rank(), group.size()
    generator = torch.Generator().manual_seed(tokens)
    xs, ws, bias = (torch.randn(shape, generator=generator) for shape in [(size, tokens, _K), (size, _N, _K), (_N,)])
    ctx = flashcomm.build_context(tokens, group, config=flashcomm.Config(fc1="on", align=_ALIGN))
    gathers, scatters, int8 = "gather" in case.op, "scatter" in case.op, case.dtype == torch.int8
    spread = 25 if int8 else 1
    xs, ws, bias = (xs * spread).to(case.dtype), (ws * spread).to(case.dtype), bias.to(case.out_dtype)
    x_scales, w_scales = ((torch.rand(size, n, generator=generator) + 1) / 128 for n in (tokens, _N))
    parts = xs.double() * (x_scales[..., None] if int8 else 1)
    weights = ws.double() * (w_scales[..., None] if int8 else 1)

    keywords: dict[str, Any] = {}
    x, x_scale = xs[rank], x_scales[rank]
    if gathers:
        x, x_scale = (flashcomm.shard_sequence(whole[0], ctx) for whole in (xs, x_scales))
        parts, weights, keywords["num_tokens"] = parts[:1], weights[rank : rank + 1], tokens
    tensors = [x.to(device)]
    expected: Tensor = parts.sum(0)
    if case.mode != "plain":
        expected = (parts @ weights.mT).sum(0) + bias
        tensors.append(ws[rank].to(device).t())
        comm_mode = "auto" if case.mode in ("on", "off") else case.mode
        keywords.update(bias=bias.to(device), fusion="off" if case.mode == "off" else "on", comm_mode=comm_mode)
    if int8:
        keywords.update(x_scale=x_scale.to(device), w_scale=w_scales[rank].to(device))
    largest = expected.abs().max()
    if scatters:
        expected, keywords["align"] = flashcomm.shard_sequence(expected, ctx), _ALIGN

    got = getattr(torch.ops.flashcomm, case.op)(*tensors, group.group_name, *[size] * scatters, **keywords).cpu()
    route = flashcomm.explain(case.op, *tensors, group=group, **keywords).routes[case.op]
    if got.shape != expected.shape or not got.isfinite().all():
        return float("inf"), route
    return float((got - expected).abs().max() / largest), route

"""What `flashcomm check` tries when it has no model: the ops against float64 on the CPU, and more on an NPU."""

import gc
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flashcomm
from flashcomm import _ops
from flashcomm.bench.timing import Timer, Variant
from flashcomm.cli import check_kernels

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FUSED_OPS = ("mm_reduce_scatter", "mm_all_reduce", "all_gather_mm")
_PLAIN_OPS = ("reduce_scatter", "all_reduce", "all_gather")
_ALIGN = 16
_NZ_FORMAT = 29
_FAMILIES, _SCHEMES = ("qwen3", "qwen3_moe", "qwen3_5_text"), ("float", "dynamic", "static")
_MODEL_LIMIT, _WIRE_LIMIT = 0.1, 0.02
_ROUNDS = 5
_SAMPLED_COLUMNS = 128  # of a wide result, so that the CPU's reference stays quick; each tile of a kernel has some

# Tokens, and K and N of a reducing op; a gather has them the other way round, as in a model.
_SHAPES = {
    "small": [(1, 256, 96), (131, 256, 96), (1031, 256, 96)],
    # Qwen2.5-7B's o_proj on 4 ranks, whose rows aiv must pad, and Qwen3-8B's down_proj on 8. An A2 has one aiv kernel
    # for up to 2048 tokens and another for more.
    "model": [(259, 896, 3584), (2051, 1536, 4096)],
    "graph": [(35, 320, 576)],
    "nz": [(35, 320, 576)],
    "wire": [(1031, 256, 0)],
    "time": [(tokens, 1536, 4096) for tokens in (256, 1024, 4096)],
}


class Case(NamedTuple):
    op: str
    dtype: torch.dtype
    mode: str  # "plain" for a collective or a kernel, "off" or "on" for fusion, a comm_mode, or a model's scheme
    kind: str = "small"  # docs/ascend.md lists the others

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.int8 else self.dtype

    @property
    def labels(self) -> tuple[str, ...]:
        return self.op, str(self.dtype).removeprefix("torch."), self.mode, self.kind


class Verdict(NamedTuple):
    failure: str  # empty if nothing went wrong
    error: float
    route: str
    note: str = ""


def all_cases(device: str) -> list[Case]:
    modes = ("off", "auto", "aiv", "ai_cpu", "ccu", "none") if device == "npu" else ("off", "on")
    cases = [Case(op, dtype, "plain") for op in ("quantize", *_PLAIN_OPS) for dtype in _DTYPES]
    cases += [Case(op, dtype, mode) for mode in modes for op in _FUSED_OPS for dtype in (*_DTYPES, torch.int8)]
    if device == "npu":
        cases += [Case(op, torch.bfloat16, "plain", "graph") for op in _PLAIN_OPS]
        cases += [Case(op, torch.bfloat16, "plain", "wire") for op in ("reduce_scatter", "all_reduce")]
        cases += [Case(name, dtype, "plain", "kernel") for name in check_kernels.KERNELS for dtype in _DTYPES]
        models = [Case(op, dtype, mode, "tiny") for op in _FAMILIES for mode in _SCHEMES for dtype in _DTYPES[1:]]
        models += [Case("qwen3", dtype, "int4", "tiny") for dtype in _DTYPES[1:]]
        models += [Case("prefill", dtype, "auto", "time") for dtype in (torch.bfloat16, torch.int8)]
        cases += models if find_spec("transformers") else []
        # NZ comes last, because allowing it changes the formats that torch_npu picks for other tensors.
        more = itertools.product(
            ("model", "graph", "time", "nz"), ("off", "auto"), _FUSED_OPS, (torch.bfloat16, torch.int8)
        )
        cases += [Case(op, dtype, mode, kind) for kind, mode, op, dtype in more if (kind, mode) != ("time", "off")]
    return cases


def judge(case: Case, group: Any, device: str) -> Verdict:
    """This rank's verdict. All ranks of the group must call it."""
    if case.op == "quantize":
        return _judge_quantize(case.dtype, device)
    if case.kind == "kernel":
        return _verdict(*check_kernels.measure(case.op, case.dtype, device))
    if case.op in (*_FAMILIES, "prefill"):
        return _judge_model(case, group, device)
    errors, routes, calls = zip(*(_run(case, shape, group, device) for shape in _SHAPES[case.kind]), strict=True)
    # A device may round after every rank's addition; an fp32 matmul also rounds along K.
    allowed = max(torch.finfo(case.out_dtype).eps * (1 + group.size() / 2), 1e-5)
    route, note = routes[-1], ""
    if case.kind == "time" and route.fused:
        pairs = [{"fused": Variant(call), "unfused": Variant(partial(call, fusion="off"))} for call in calls]
        note = _times(zip([shape[0] for shape in _SHAPES["time"]], pairs, strict=True), device)
    how = f"{route.backend} {route.comm_mode or 'fused'}" if route.fused else f"{route.backend} unfused"
    if route.wire == "int8":
        allowed, how = allowed + _WIRE_LIMIT, f"{route.backend} int8 wire"
    return _verdict(max(errors), allowed, how, note)


def _verdict(error: float, allowed: float, route: str, note: str = "") -> Verdict:
    return Verdict("" if error <= allowed else f"FAILED: above {allowed:.1e}", error, route, note)


def _judge_model(case: Case, group: Any, device: str) -> Verdict:
    from flashcomm.cli import check_tiny  # it imports transformers

    if case.kind == "time":
        return Verdict(
            "", float("nan"), "-", _times(check_tiny.prefills(case.dtype == torch.int8, group, device), device)
        )
    errors, layers = check_tiny.errors_by_route(case.op, case.mode, case.dtype, group, device)
    gc.collect()  # a captured graph must not outlive its group
    note = ", ".join(f"{route} {error:.1e}" for route, error in errors.items())
    return _verdict(max(errors.values()), _MODEL_LIMIT, layers, note)


def _times(by_tokens: Iterable[tuple[int, dict[str, Variant]]], device: str) -> str:
    timer, notes = Timer(torch.device(device), _ROUNDS), []
    for tokens, variants in by_tokens:
        times = timer.compare(f"{tokens} tokens", variants)
        notes.append(f"{tokens} tokens: " + ", ".join(f"{name} {t.median * 1e3:.3g} ms" for name, t in times.items()))
    return "; ".join(notes)


def _judge_quantize(dtype: torch.dtype, device: str) -> Verdict:
    """W8A8's rounding of activations, with an all-zero row."""
    x = (torch.randn(5, 256, generator=torch.Generator().manual_seed(0)) * torch.arange(5)[:, None]).to(dtype)
    values, scales = (part.cpu() for part in _ops.quantize(x.to(device)))
    error = float((values * scales[:, None] - x).abs().max() / x.abs().max())
    return Verdict("" if error <= 1 / 127 else "FAILED: above one step", error, "local")


def _run(
    case: Case, shape: tuple[int, int, int], group: Any, device: str
) -> tuple[float, flashcomm.Route, Callable[..., Tensor]]:
    """The error, the route, and the call, to make again."""
    rank, size = group.rank(), group.size()
    gathers, scatters, int8 = "gather" in case.op, "scatter" in case.op, case.dtype == torch.int8
    is_wide = case.kind in ("model", "time")
    tokens, k, n = (shape[0], shape[2], shape[1]) if gathers and is_wide else shape
    generator = torch.Generator().manual_seed(tokens)
    xs, ws, bias = (torch.randn(sizes, generator=generator) for sizes in [(size, tokens, k), (size, n, k), (n,)])
    ctx = flashcomm.build_context(tokens, group, config=flashcomm.Config(fc1="on", align=_ALIGN))
    spread = 25 if int8 else 1
    xs, ws, bias = (xs * spread).to(case.dtype), (ws * spread).to(case.dtype), bias.to(case.out_dtype)
    x_scales, w_scales = ((torch.rand(size, count, generator=generator) + 1) / 128 for count in (tokens, n))
    sample = torch.linspace(0, n - 1, _SAMPLED_COLUMNS).long() if is_wide else slice(None)
    parts = xs.double() * (x_scales[..., None] if int8 else 1)
    weights = ws[:, sample].double() * (w_scales[:, sample, None] if int8 else 1)

    keywords: dict[str, Any] = {"wire": "int8"} if case.kind == "wire" else {}
    x, x_scale = xs[rank], x_scales[rank]
    if gathers:
        x, x_scale = (flashcomm.shard_sequence(whole[0], ctx) for whole in (xs, x_scales))
        parts, weights, keywords["num_tokens"] = parts[:1], weights[rank : rank + 1], tokens
    tensors = [x.to(device)]
    expected: Tensor = parts.sum(0)
    if case.mode != "plain":
        expected = (parts @ weights.mT).sum(0) + bias[sample]
        tensors.append(_as_nz(ws[rank].t()) if case.kind == "nz" else ws[rank].to(device).t())
        comm_mode = "auto" if case.mode in ("on", "off") else case.mode
        keywords.update(bias=bias.to(device), fusion="off" if case.mode == "off" else "on", comm_mode=comm_mode)
    if int8:
        keywords.update(x_scale=x_scale.to(device), w_scale=w_scales[rank].to(device))
    largest = expected.abs().max()
    if scatters:
        expected, keywords["align"] = flashcomm.shard_sequence(expected, ctx), _ALIGN

    call = partial(getattr(torch.ops.flashcomm, case.op), *tensors, group.group_name, *[size] * scatters, **keywords)
    got = (_replay(call, tensors[0], group) if case.kind == "graph" else call()).cpu()
    route = flashcomm.explain(case.op, *tensors, group=group, **keywords).routes[case.op]
    if got.shape != (len(expected), k if case.mode == "plain" else n) or not got.isfinite().all():
        return float("inf"), route, call
    return float((got[:, sample] - expected).abs().max() / largest), route, call


def _as_nz(w: Tensor) -> Tensor:
    torch.get_device_module("npu").config.allow_internal_format = True
    nz = torch.ops.npu.npu_format_cast(w.contiguous().to("npu"), _NZ_FORMAT)
    if torch.ops.npu.get_npu_format(nz) != _NZ_FORMAT:
        raise RuntimeError("torch_npu did not make the weight NZ")
    return nz


def _replay(call: Callable[[], Tensor], x: Tensor, group: Any) -> Tensor:
    """The result of a graph that is captured, and first replayed, while `x` holds zeros."""
    npu = torch.get_device_module("npu")
    flashcomm.warmup(group)
    values, graph = x.clone(), npu.NPUGraph()
    x.zero_()
    with npu.graph(graph):
        result = call()
    graph.replay()
    x.copy_(values)
    graph.replay()
    return result.cpu()

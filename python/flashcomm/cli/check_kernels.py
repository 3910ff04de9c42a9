"""`flashcomm check` on an NPU: each step of a decoder layer, against the same step in float32 on the CPU."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm.hf.sample_run import relative_error
from flashcomm.quantization import packed_on

_TOKENS = (1, 131)
_WIDTH, _EXPERT_WIDTH, _INNER, _EXPERTS = 3584, 256, 96, 3
_INT8_ERROR = 0.03  # for values that round to the next step


class _Inputs:
    """Gives the same random values, which `rounded` can hold, on any device and in any type."""

    def __init__(self, tokens: int, rounded: torch.dtype, dtype: torch.dtype, device: str) -> None:
        self.tokens, self.dtype, self.device = tokens, dtype, device
        self._rounded, self._generator = rounded, torch.Generator().manual_seed(tokens)

    def __call__(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self._generator).to(self._rounded).to(self.device, self.dtype)

    def integers(self, stop: int, *sizes: int) -> Tensor:
        return torch.randint(stop, sizes, generator=self._generator).to(self.device)

    def static_range(self) -> Tensor:
        return torch.tensor([[1 / 16], [-7]]).to(self.device)

    def stack(self, rows: int, columns: int, int8: bool) -> tuple[Tensor, Tensor | None]:
        weights = self(_EXPERTS, rows, columns) / 16
        if not int8:
            return weights, None
        values, scales = _ops.quantize(weights.flatten(0, 1))
        return values.view(weights.shape), scales.view(_EXPERTS, rows)


def _norm(new: _Inputs, adds: bool = True, offset: int = 0, to: str = "") -> Tensor:
    """With a bias, as in a smoothed checkpoint. The result has what was normed beside it."""
    x, residual, weight, bias = new(new.tokens, _WIDTH), new(new.tokens, _WIDTH), new(_WIDTH) / 2, new(_WIDTH)
    static = new.static_range() if to == "static" else ()
    total, values, *scales = _ops.norm(x, weight, residual if adds else None, offset, bias, bool(to), *static)
    values = values.cpu().float() * (1 / 16 if to == "static" else scales[0].cpu()[:, None] if to else 1)
    return torch.cat([total.cpu().float(), values])


def _experts(new: _Inputs, int8: bool) -> Tensor:
    """Each token chooses one expert of this rank's, and one of another's."""
    x, own = new(new.tokens, _EXPERT_WIDTH), new.integers(_EXPERTS, new.tokens, 1)
    stacks = *new.stack(2 * _INNER, _EXPERT_WIDTH, int8), *new.stack(_EXPERT_WIDTH, _INNER, int8)
    route = torch.cat([own, own + _EXPERTS], 1), new(new.tokens, 2)
    return _ops.experts(*(_ops.quantize(x) if int8 else (x, None)), *route, *stacks, _EXPERTS, new.dtype, 2 * _EXPERTS)


def _static_experts(new: _Inputs) -> Tensor:
    x = _ops.quantize(new(new.tokens, _EXPERT_WIDTH), *new.static_range())
    groups = (torch.arange(new.tokens) % (_EXPERTS + 1)).to(new.device)
    bias = new.integers(1 << 14, _EXPERTS, _INNER).int()
    return _ops.grouped_mm(*x, groups, *new.stack(_INNER, _EXPERT_WIDTH, int8=True), bias, new.dtype)


def _packed(new: _Inputs, encoding: str) -> Tensor:
    """The weight is rounded alike on both sides, but the CPU rounds x too."""
    scheme, layer, weight = packed_on(new.device), torch.nn.Module(), new(_INNER, _EXPERT_WIDTH) / 16
    (scheme.hold if encoding == "int4" else scheme.hold_vocabulary)(weight).give_to(layer)
    return scheme.matmul(layer, new(new.tokens, _EXPERT_WIDTH), layer.get_parameter("weight").t(), None)


KERNELS: dict[str, Callable[[_Inputs], Tensor]] = {
    "norm": partial(_norm, adds=False),
    "add_norm": _norm,
    "gemma_norm": partial(_norm, offset=1),
    "norm_to_dynamic": partial(_norm, to="dynamic"),
    "norm_to_static": partial(_norm, to="static"),
    "quantize_static": lambda new: _ops.quantize(new(new.tokens, _WIDTH), *new.static_range())[0],
    "rotary": lambda new: _ops.rotate(
        new(2, new.tokens, 5, 128), new(1, new.tokens, 1, 128), new(1, new.tokens, 1, 128)
    ),
    "swiglu": lambda new: _ops.gate(new(new.tokens, _WIDTH)),
    "experts": partial(_experts, int8=False),
    "experts_dynamic": partial(_experts, int8=True),
    "experts_static": _static_experts,
    "int4_packed": partial(_packed, encoding="int4"),
    "int8_packed": partial(_packed, encoding="int8"),
}


def measure(name: str, dtype: torch.dtype, device: str) -> tuple[float, float, str]:
    """The error, the most that it may be, and the vendor's ops that ran."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile() as profile:
        got = [KERNELS[name](_Inputs(tokens, dtype, dtype, device)).cpu().float() for tokens in _TOKENS]
    expected = [KERNELS[name](_Inputs(tokens, dtype, torch.float32, "cpu")).float() for tokens in _TOKENS]
    ran = [
        event.name.removeprefix("npu::npu_") for event in profile.function_events if event.name.startswith("npu::npu_")
    ]
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4) + _INT8_ERROR * name.endswith(("dynamic", "static", "packed"))
    vendors = " ".join(dict.fromkeys(op for op in ran if "cast" not in op))
    return max(map(relative_error, got, expected)), allowed, vendors or "ATen ops"

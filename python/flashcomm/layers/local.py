"""Modules that one rank computes alone, over weights that a checkpoint stores quantised."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.layers.base import sum_type
from flashcomm.quantization import Held, KeepsScales, Scheme
from flashcomm.quantization.scheme import frozen, sum_one_by_one

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class LocalLinear(KeepsScales):
    weight: Tensor
    bias: Tensor | None
    in_features: int
    _scheme: Scheme

    def __init__(self, held: Held) -> None:
        super().__init__()
        self.bias = None
        held.give_to(self)
        self.out_features = len(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self._scheme.matmul(self, x.reshape(-1, self.in_features), self.weight.t(), self.bias)
        return y.view(*x.shape[:-1], self.out_features)

    def in_float32(self, x: Tensor) -> Tensor:
        """For `[tokens, in]`. A partial result may be so large that its rounding would swamp the ranks' sum."""
        weight = self.weight.float() if self.weight.is_floating_point() else self.weight
        return self._scheme.matmul(self, x.float(), weight.t(), None if self.bias is None else self.bias.float())

    def extra_repr(self) -> str:
        return f"weight={[self.out_features, self.in_features]}, bias={self.bias is not None}, {self._scheme.title}"


class Expert(nn.Module):
    """A SiLU-gated expert, or this rank's part of one."""

    def __init__(self, gate: Held, up: Held, down: Held) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = LocalLinear(gate), LocalLinear(up), LocalLinear(down)

    def forward(self, x: Tensor) -> Tensor:
        inner = nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(inner) if sum_type(inner) == inner.dtype else self.down_proj.in_float32(inner)


class StackedLinear(KeepsScales):
    """One projection of those experts that hold it in one scheme, by their numbers. Any other expert gives zeros."""

    weight: Tensor
    bias: Tensor  # if any of them has one
    slots: Tensor  # each expert's place in the stack, and last that of all the experts past those
    _scheme: Scheme

    def __init__(self, layers: Mapping[int, LocalLinear]) -> None:
        super().__init__()
        first, places = next(iter(layers.values())), {number: place for place, number in enumerate(layers)}
        slots = torch.tensor([places.get(number, len(layers)) for number in range(max(layers) + 2)])
        self.register_buffer("slots", slots.to(first.weight.device), persistent=False)
        Held(first._scheme, first._scheme.stack(list(layers.values())), first.in_features).give_to(self)
        for layer, own in zip(layers.values(), self.weight, strict=True):
            layer.weight = frozen(own)  # a view, so that it is held once

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        groups = self.slots.index_select(0, choices.clamp(max=len(self.slots) - 1))
        y = self._scheme.grouped_matmul(self, x, groups)
        return y.add_(self.bias.index_select(0, groups).to(y.dtype)) if hasattr(self, "bias") else y


class SeparateExperts(nn.Module):
    """Experts that each have their own input scales, bias or scheme.

    The host reads the choices, and runs the experts one by one. On an NPU they are also stacked, by projection and
    scheme, and nothing is read. The stacks are not children, so `state_dict()` is the same on every device.
    """

    is_partial = True  # whether the ranks' results are yet to be summed

    def __init__(self, experts: Mapping[int, Expert]) -> None:
        super().__init__()
        for number, expert in experts.items():
            self.add_module(str(number), expert)
        self._stack_if_on_npu()
        self.register_load_state_dict_post_hook(SeparateExperts._stack_if_on_npu)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._stack_if_on_npu()
        return self

    def _stack_if_on_npu(self, _keys: Any = None) -> None:
        self._stacks: dict[str, list[StackedLinear]] = {}
        experts: dict[int, Any] = {int(number): each for number, each in self._modules.items()}
        layers = [getattr(expert, name) for expert in experts.values() for name in _PROJECTIONS]
        if not layers or not all(each.weight.device.type == "npu" and each._scheme.has_fused_ops for each in layers):
            return
        for name in _PROJECTIONS:
            by_scheme: dict[str, dict[int, LocalLinear]] = {}
            for number, expert in experts.items():
                by_scheme.setdefault(getattr(expert, name)._scheme.title, {})[number] = getattr(expert, name)
            self._stacks[name] = [*map(StackedLinear, by_scheme.values())]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        dtype = sum_type(hidden_states) if self.is_partial else hidden_states.dtype
        if not self._modules:
            return torch.zeros_like(hidden_states, dtype=dtype)
        run = self._run_stacked if self._stacks else self._run_one_by_one
        return run(hidden_states, top_k_index, top_k_weights).to(dtype)

    def _run_stacked(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def project(name: str, x: Tensor) -> Tensor:
            first, *others = (stack(x, choices) for stack in self._stacks[name])
            return sum(others, first)

        choices, shape = top_k_index.flatten().long(), (*top_k_index.shape, hidden_states.shape[1])
        x = hidden_states[:, None].expand(shape).flatten(0, 1)
        y = project("down_proj", nn.functional.silu(project("gate_proj", x)) * project("up_proj", x))
        return (y.view(shape).float() * top_k_weights[..., None].float()).sum(1)

    def _run_one_by_one(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return sum_one_by_one(lambda number: self._modules.get(str(number)), hidden_states, top_k_index, top_k_weights)

"""A block's stacked experts, split by intermediate feature, by expert, or both."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashcomm import _ops
from flashcomm.config import Config
from flashcomm.hf.mixins import is_from_transformers, mix_in
from flashcomm.hf.prequantized import StoredExperts, stacking, stored_of
from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import CannotSplit
from flashcomm.layers.base import check_unhooked, sum_type
from flashcomm.layers.moe import LocalExperts
from flashcomm.layers.partition import features
from flashcomm.quantization import scheme_of
from flashcomm.quantization.scheme import frozen, sum_one_by_one

_ROW_UNIT = 8  # torch's grouped matmul wants rows of whole 16 bytes


class Layout(NamedTuple):
    """How the weights lie. transformers declares this for most experts, under the same names."""

    has_gate: bool = True
    is_transposed: bool = False  # [experts, in, out]
    is_concatenated: bool = True  # all gates and then all ups, not by turns


class Experts:
    """SiLU-gated experts run in our own op. Any others keep their forward, over this rank's slices."""

    def __init__(self, parent: nn.Module, name: str, title: str, layout: Layout | None, splitter: Splitter) -> None:
        self.parent, self.name, config = parent, name, splitter.config
        splitter.partition.ranks_per_expert(config.ep_size)  # a wrong one is refused even where it would be ignored
        experts = getattr(parent, name)
        # Declared experts take each token's choices and weights, and compute just what the declaration says.
        self.declared = hasattr(experts, "has_gate") and is_from_transformers(experts)
        if not self.declared and (layout is None or not is_from_transformers(experts)):
            raise CannotSplit(f"{name} does not declare how its weights lie")
        self.layout = layout or Layout(*(getattr(experts, flag, True) for flag in Layout._fields))
        self.takes_every_token = len(inspect.signature(experts.forward).parameters) == 1  # and so no choices
        self.up = "gate_up_proj" if self.layout.has_gate else "up_proj"
        self.count, self.dtype = len(experts.down_proj), experts.down_proj.dtype
        self.inner = experts.down_proj.shape[1 if self.layout.is_transposed else 2]
        known = {self.up, "down_proj", f"{self.up}_bias", "down_proj_bias"}
        if unknown := [path for path, _ in experts.named_parameters() if path not in known]:
            raise CannotSplit(f"the plan does not say how to split {name}.{unknown[0]}")
        if getattr(experts, "has_post_expert_norm", False) or len(getattr(experts, self.up)) != self.count:
            raise CannotSplit(f"{name} does more than sum its experts' results")
        check_unhooked(experts, title)

        self.native = self.layout == Layout() and is_plain_swiglu(experts)
        self.ep_size = config.ep_size if self.declared else 1
        if not self.native and (
            self.count < self.ep_size or self.inner < splitter.partition.ranks_per_expert(self.ep_size)
        ):
            raise CannotSplit("it has too few experts or features for so many ranks")
        self.description = f"{self.count} experts split by intermediate feature"
        if self.ep_size > 1:
            self.description = f"{self.count} experts dealt out to {self.ep_size} sets of ranks"
        if config.quantization and not self.native:
            self.description += ", and not quantised, since they are not plain SiLU-gated ones"
        if (stored := stored_of(experts)) and not stacking(stored):
            self.description += (
                ", and run one by one unless on an NPU, since they have a bias, static scales or unlike schemes"
            )

    @property
    def module(self) -> Any:
        return getattr(self.parent, self.name)

    def split_weights(self, splitter: Splitter) -> nn.Module:
        """Leaves a module that returns this rank's partial result."""
        experts, config = self.module, splitter.config
        stack = (splitter.reader.for_layer(config) if self.native else splitter.reader).stack
        own, inner = splitter.partition.experts(self.count, self.inner, self.ep_size, 1 if self.native else _ROW_UNIT)
        if stored := stored_of(experts):
            setattr(self.parent, self.name, _read_stored(experts, stored, own, inner, splitter))
            return self.module
        out_dim, in_dim = (2, 1) if self.layout.is_transposed else (1, 2)
        up = stack(getattr(experts, self.up), own, self._up_spans(inner), out_dim)
        down = stack(experts.down_proj, own, [inner], in_dim)
        if self.native:
            native = _NativeExperts(up, down, own.start, scheme_of(config, splitter.tp.device_type))
            native.total = self.count
            setattr(self.parent, self.name, native)
            return native

        setattr(experts, self.up, frozen(up))
        experts.down_proj = frozen(down)
        if (bias := getattr(experts, f"{self.up}_bias", None)) is not None:
            setattr(experts, f"{self.up}_bias", frozen(stack(bias, own, self._up_spans(inner), 1)))
        if (bias := getattr(experts, "down_proj_bias", None)) is not None:
            bias = splitter.reader.take(bias, [own])
            experts.down_proj_bias = frozen(bias if inner.start == 0 else bias.zero_())  # it must count once
        if not self.declared:
            return mix_in(experts, _EveryExpert) if self.takes_every_token else experts
        experts.num_experts = len(own)
        experts = mix_in(experts, _OwnExperts)
        experts.first, experts.holds_all = own.start, self.ep_size == 1
        return experts

    def _up_spans(self, inner: range) -> list[range]:
        if not self.layout.has_gate:
            return [inner]
        if not self.layout.is_concatenated:
            return [features(inner, 2)]
        return [inner, features(inner, offset=self.inner)]


def is_plain_swiglu(experts: Any) -> bool:
    return (
        hasattr(experts, "has_gate")
        and is_from_transformers(experts)
        and Layout(*(getattr(experts, flag, True) for flag in Layout._fields)) == Layout()
        and not getattr(experts, "has_post_expert_norm", False)
        and not experts.has_bias
        and experts._apply_gate.__name__ == "_default_apply_gate"
        and type(getattr(experts, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    )


def _read_stored(experts: Any, stored: StoredExperts, own: range, inner: range, splitter: Splitter) -> nn.Module:
    if not (quantization := stacking(stored)):
        return splitter.stored.separate_experts(stored, own, inner)
    down = experts.down_proj.new_empty(len(own), experts.down_proj.shape[1], len(inner))  # on the meta device
    gate_up = down.new_empty(len(own), 2 * len(inner), down.shape[1])
    scheme = scheme_of(Config(quantization=quantization), splitter.tp.device_type)
    stacked = _NativeExperts(gate_up, down, own.start, scheme)
    stacked.total = len(experts.down_proj)
    splitter.stored.fill_experts(stacked, stored, own, inner)
    return stacked


class _NativeExperts(LocalExperts):
    """This rank's experts, called as transformers' are."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        dtype = self.down_proj.dtype if self.down_proj.is_floating_point() else hidden_states.dtype
        x, scale = self._scheme.quantize_input(hidden_states.to(dtype))
        return super().forward(x, scale, top_k_index.long(), top_k_weights, dtype).to(sum_type(hidden_states))


def _must_widen(weight: Tensor) -> bool:
    """Whether experts that keep their own forward would round this rank's partial result."""
    return sum_type(weight) != weight.dtype and not torch.compiler.is_compiling()


class _OwnExperts(nn.Module):
    """Mixed into declared experts of which this rank holds those from `first` on. It runs the choices of those."""

    first: int
    holds_all: bool
    num_experts: int

    def forward(self: Any, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        widens = _must_widen(self.down_proj)
        if self.holds_all and not widens:
            return super().forward(hidden_states, *args, **kwargs)
        choices, weights = sorted([*args, *kwargs.values()], key=Tensor.is_floating_point)
        own = choices - self.first
        if widens:
            experts = {number: partial(self._widened, number) for number in range(self.num_experts)}
            return sum_one_by_one(experts.get, hidden_states, own, weights)
        chosen = torch.nonzero((own >= 0) & (own < self.num_experts), as_tuple=True)
        total = torch.zeros_like(hidden_states)
        if len(tokens := chosen[0]):
            results = super().forward(hidden_states[tokens], own[chosen][:, None], weights[chosen][:, None])
            total.index_add_(0, tokens, results)
        return total

    def _widened(self: Any, expert: int, x: Tensor) -> Tensor:
        """What the declaration says that an expert computes, with its last matmul in float32."""

        def project(x: Tensor, name: str) -> Tensor:
            weight = getattr(self, name)[expert].to(x.dtype)
            bias = getattr(self, f"{name}_bias")[expert].to(x.dtype) if self.has_bias else None
            return _ops.local_mm(x, weight if self.is_transposed else weight.t(), bias)

        x = x.to(self.down_proj.dtype)
        inner = self._apply_gate(project(x, "gate_up_proj")) if self.has_gate else self.act_fn(project(x, "up_proj"))
        return project(inner.float(), "down_proj")


class _EveryExpert(nn.Module):
    """Mixed into Llama 4's experts, each of which takes every token, weighted already."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not _must_widen(self.down_proj):
            return super().forward(hidden_states)
        gate, up = torch.bmm(hidden_states.unflatten(0, (len(self.down_proj), -1)), self.gate_up_proj).chunk(2, -1)
        pairs = zip(up * self.act_fn(gate), self.down_proj, strict=True)
        return torch.cat([_ops.local_mm(inner.float(), down.float()) for inner, down in pairs])

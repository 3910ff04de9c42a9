"""Decides whether a decoder's layers may take the fast route: once by a probe, and again at every forward pass."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from flashcomm.hf.choose_styles import Survey
from flashcomm.hf.fast.layer import FastLayer
from flashcomm.hf.fast.probe import probe
from flashcomm.hf.fast.stack import Stack, shape_of
from flashcomm.hf.forward_pass import ForwardPass
from flashcomm.hf.mixins import PicklableClass, original_class

_PATCHED = "transformers' code has been patched since the probe"


class FastRoute:
    """What has been proved of one decoder. `unproved` says why nothing has."""

    def __init__(self, unproved: str = "", implementation: str = "", classes: Sequence[PicklableClass] = ()) -> None:
        self.unproved, self._implementation, self._classes = unproved, implementation, list(classes)
        self._code = self._current_code()

    @classmethod
    def find(cls, survey: Survey, shard_alone: Callable[[Any], None]) -> "FastRoute":
        """Probes a decoder that has not been split yet. `shard_alone` shards one for a lone rank, and trusts it."""
        if not (survey.is_swept and survey.family.fast):
            return cls("it serves only the Llama, Mistral, Qwen2, Qwen3 and Qwen3.5 shapes")
        if (implementation := survey.decoder.config._attn_implementation) not in ("sdpa", "eager"):
            return cls(f"the attention implementation is {implementation}, not sdpa or eager")
        classes: dict[type, None] = {}

        def make_fast(small: Any) -> None:
            classes.update(
                (type(module), None) for module in [small, *small.layers.modules()] if module is not small.layers
            )
            shard_alone(small)

        if unproved := probe(survey.decoder, make_fast):
            return cls(unproved)
        if others := {original_class(module) for layer in survey.layers for module in layer.modules()} - classes.keys():
            return cls(f"the layers hold a {others.pop().__name__}, which their config does not make")
        watched = [PicklableClass(kind) for kind in classes if kind.__module__.startswith("transformers.")]
        return cls("", implementation, watched)

    def install(self, decoder: Any, state: ForwardPass) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer

        if self.unproved:
            return
        is_sdpa = decoder.config._attn_implementation == "sdpa"
        for index, layer in enumerate(decoder.layers):
            attention = getattr(layer, "self_attn", None)
            if attention is None or hasattr(attention, "qkv_proj"):
                layer._fast = FastLayer(layer, state, (DynamicCache, DynamicLayer), is_sdpa)
                layer._fast.index = index
        if self._classes:  # a patch may also be put on the classes that splitting has made
            self._classes += map(PicklableClass, {type(module) for module in decoder.layers.modules()})
            self._code = self._current_code()
        # Layers of one type are given one mask.
        types = getattr(decoder.config, "layer_types", None) or itertools.repeat("")
        typed = zip(decoder.layers, types, strict=False)
        for (shape, _), alike in itertools.groupby(typed, lambda pair: (shape_of(pair[0]._fast), pair[1])):
            first, *followers = (layer for layer, _ in alike)
            if shape is not None and followers:
                first._stack = Stack(first._fast, followers)

    def obstacle(self, config: Any, device_type: str) -> str:
        """Why no layer may take the fast route in a pass that begins now; or nothing."""
        if self.unproved:
            return self.unproved
        if device_type not in ("cpu", "npu"):
            return "it runs only on the CPU and on an NPU"
        if config._attn_implementation != self._implementation:
            return "the attention implementation has changed since the probe"
        if torch.is_autocast_enabled(device_type):
            return "autocast is on"
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return "there is a global module hook"
        return "" if self._current_code() == self._code else _PATCHED

    def _current_code(self) -> list[Any]:
        """The functions that the fast route stands in for."""
        if not self._classes:
            return []
        home = vars(sys.modules[self._classes[0].value.__module__])
        cache_utils = sys.modules["transformers.cache_utils"]
        return [
            *(kind.value.forward for kind in self._classes),
            *(home.get(name) for name in ("apply_rotary_pos_emb", "rotate_half")),
            home["ALL_ATTENTION_FUNCTIONS"]["sdpa"],
            cache_utils.DynamicCache.update,
            cache_utils.DynamicLayer.update,
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        unproved = self.unproved or ("" if self._current_code() == self._code else _PATCHED)
        return FastRoute, (unproved, self._implementation, self._classes)


def layer_obstacle(layer: nn.Module) -> str:
    """Why one layer of a decoder that may take the fast route does not; or nothing."""
    fast: FastLayer | None = getattr(layer, "_fast", None)
    return "its attention has no merged qkv_proj" if fast is None else fast.obstacle()

"""Decides whether a model's layers may take the fast route: once by a probe, and again at every forward pass."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flashcomm.hf.choose_styles import StyledOutline
from flashcomm.hf.hooks import has_global_hook
from flashcomm.hf.mixins import PicklableClass, original_class
from flashcomm.hf.native.binding import Binding, Structure, structure_of
from flashcomm.hf.native.caches import watched_code
from flashcomm.hf.native.probe import probe

_PATCHED = "transformers' code has been patched since the probe"
_FAMILIES = "Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3.5, Phi-3, Granite, Gemma 2 and Gemma 3"


class FastRoute:
    """What has been proved of one decoder. `unproved` says why nothing has."""

    _binding: Binding | None

    def __init__(
        self,
        unproved: str = "",
        implementation: str = "",
        knows_delta: bool = False,
        classes: Sequence[PicklableClass] = (),
        structures: Sequence[Structure] = (),
    ) -> None:
        self.unproved, self.implementation, self._knows_delta = unproved, implementation, knows_delta
        self._structures = list(structures)
        self._watch(classes)
        self.unbind()

    @classmethod
    def find(cls, outline: StyledOutline, shard_alone: Callable[[Any, "FastRoute"], None]) -> "FastRoute":
        """Probes a decoder that has not been split yet. `shard_alone` shards one for a lone rank, onto a route."""
        if not (outline.is_tested_type and outline.family.fast):
            return cls(f"it serves only {_FAMILIES}")
        if (implementation := outline.decoder.config._attn_implementation) not in ("sdpa", "eager"):
            return cls(f"the attention implementation is {implementation}, not sdpa or eager")
        classes: dict[type, None] = {}

        def attempt(knows_delta: bool) -> str:
            def make_fast(small: Any) -> None:
                classes.update(
                    (type(each), None) for each in [small, *small.layers.modules()] if each is not small.layers
                )
                shard_alone(small, cls("", implementation, knows_delta))

            return probe(outline.decoder, make_fast)

        # Older releases of transformers keep other recurrent states. There those blocks stay their own.
        knows_delta = not (unproved := attempt(True))
        if unproved and any(hasattr(layer, "linear_attn") for layer in outline.layers):
            unproved = attempt(False)
        if unproved:
            return cls(unproved)
        if (
            others := {original_class(module) for layer in outline.layers for module in layer.modules()}
            - classes.keys()
        ):
            return cls(f"the layers hold a {others.pop().__name__}, which their config does not make")
        watched = [PicklableClass(kind) for kind in classes if kind.__module__.startswith("transformers.")]
        return cls("", implementation, knows_delta, watched)

    def install(self, decoder: Any) -> None:
        """For a decoder that has just been split."""
        if self.unproved:
            return
        self._structures = [structure_of(layer) for layer in decoder._layers]
        if self._classes:  # a patch may also be put on the classes that splitting has made
            self._watch([*self._classes, *map(PicklableClass, {type(module) for module in decoder.layers.modules()})])

    def obstacle(self, config: Any, device_type: str) -> str:
        """Why no layer may take the fast route in a pass that begins now; or nothing."""
        if self.unproved:
            return self.unproved
        if device_type not in ("cpu", "npu"):
            return "it runs only on the CPU and on an NPU"
        if config._attn_implementation != self.implementation:
            return "the attention implementation has changed since the probe"
        if torch.is_autocast_enabled(device_type):
            return "autocast is on"
        if has_global_hook():
            return "there is a global module hook"
        return "" if self._current_code() == self._code else _PATCHED

    def bind(self, decoder: Any) -> Binding:
        if self._binding is None or not self._binding.fits(decoder):
            self._binding = Binding(decoder, self._structures, self.implementation, self._knows_delta)
        return self._binding

    def unbind(self) -> None:
        """Lets go of the weights."""
        self._binding = None

    def _watch(self, classes: Sequence[PicklableClass]) -> None:
        self._classes = list(classes)
        self._home = vars(sys.modules[classes[0].value.__module__]) if classes else {}
        self._functions = [
            name for name, value in self._home.items() if callable(value) and not isinstance(value, type)
        ]
        self._code = self._current_code()

    def _current_code(self) -> list[Any]:
        """The functions that the fast route stands in for."""
        if not self._classes:
            return []
        attention = self._home["ALL_ATTENTION_FUNCTIONS"].get(self.implementation)
        forwards = [kind.value.forward for kind in self._classes]
        return [*forwards, *map(self._home.get, self._functions), attention, *watched_code()]

    def __reduce__(self) -> tuple[Any, ...]:
        unproved = self.unproved or ("" if self._current_code() == self._code else _PATCHED)
        return FastRoute, (unproved, self.implementation, self._knows_delta, self._classes, self._structures)

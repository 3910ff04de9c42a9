"""The native decoder of a model as it is now. It is built again if anything in the layers changes."""

from typing import Any

from torch import nn

from flashcomm._native import _C
from flashcomm.hf.hooks import has_hook
from flashcomm.hf.mixins import original_class
from flashcomm.hf.native.description import Attention, GatedDelta, Layer, Mixture, Unfit, describe, describe_last_norm

Structure = dict[str, type]  # the class of each module in a layer, by its path
_HELD = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_DROPOUTS = ("attention_dropout", "p")


def structure_of(layer: nn.Module) -> Structure:
    return {path: original_class(module) for path, module in layer.named_modules()}


class _Listed(nn.ModuleList):
    """The layers as a pass sees them. transformers takes a slice at every step, and a list is far quicker to make."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self.__dict__ = layers.__dict__

    def __getitem__(self, index: Any) -> Any:
        return [*self._modules.values()][index]


class Binding:
    def __init__(self, decoder: Any, structures: list[Structure], implementation: str, knows_delta: bool) -> None:
        self.layers: list[Any] = decoder._layers
        self.obstacles = [_obstacle(*each) for each in zip(self.layers, structures, strict=True)]
        self.described: list[Layer | None] = [None] * len(self.layers)
        for index, layer in enumerate(self.layers):
            try:
                if not self.obstacles[index]:
                    self.described[index] = describe(layer, implementation, knows_delta)
            except Unfit:
                self.obstacles[index] = "its norms differ in type or device"
        self.mixers = [getattr(layer, "self_attn", None) or layer.linear_attn for layer in self.layers]

        self.is_in_order = list(decoder.layers) == self.layers
        # Whether each layer can run together with its neighbours, since nobody looks at its input or its output.
        self.joins = [
            described is not None and not (has_hook(layer) or "forward" in vars(layer) or layer._compiled_call_impl)
            for layer, described in zip(self.layers, self.described, strict=True)
        ]
        bodies = [block.body for described in self.described for block in described or ()]
        self.routes_experts = any(isinstance(body, Mixture) for body in bodies)
        self.knows_mixers = all(described and described.mixer.body is not None for described in self.described)
        self.cuts_every_block = all(body is not None and not isinstance(body, Mixture) for body in bodies)

        # With no hook in the layers, nothing can change the model between the start of a pass and its last norm.
        self.is_unwatched = self.is_in_order and all(self.joins)
        norm = decoder.norm
        is_plain = (
            self.is_unwatched and not _obstacle(norm, {"": structures[0]["input_layernorm"]}) and not has_hook(norm)
        )
        described = describe_last_norm(norm) if is_plain else None
        self.last_norm = described and norm
        self.native = _C.Decoder(self.described, described, decoder._pass.tp.name)
        self.listed = _Listed(decoder.layers)

        self._container, self._group = decoder.layers, decoder._pass.tp
        modules = [decoder.layers, norm, *(module for layer in self.layers for module in layer.modules())]
        dicts = [each for module in modules for each in (vars(module), *map(vars(module).get, _HELD))]
        self._held: list[object] = []
        self.snapshot = _C.Snapshot(modules, dicts, self._held)

    def fits(self, decoder: Any) -> bool:
        return decoder.layers is self._container and decoder._pass.tp is self._group and self.snapshot.is_current()

    def mixer_of(self, index: int) -> Attention | GatedDelta | None:
        return self.described[index].mixer.body  # type: ignore[union-attr, return-value]


def _obstacle(layer: nn.Module, structure: Structure) -> str:
    """Why a layer must take the general route; or nothing."""
    modules = dict(layer.named_modules())
    for path in [*structure, *modules.keys() - structure.keys()]:
        module, name = modules.get(path), path.rpartition(".")[2]
        if module is None or original_class(module) is not structure.get(path) or (path and "forward" in vars(module)):
            return f"its {name} has been replaced or patched"
        if path and has_hook(module):
            return f"its {name} has a hook"
        if module.training and any(getattr(module, rate, 0) for rate in _DROPOUTS):
            return f"its {name} is training, with dropout"
    return ""

"""Fits a model on the meta device to a quantised checkpoint: marks its layers, and adds what smoothing added."""

import re
from typing import Any

from torch import Tensor, nn

from flashcomm.hf.biased_norm import BiasedNorm
from flashcomm.hf.loading.checkpoint import Checkpoint, StoredTensor
from flashcomm.hf.loading.conversion import Weights
from flashcomm.hf.loading.formats import Format
from flashcomm.hf.loading.formats.base import QuantizedWeight
from flashcomm.hf.mixins import mix_in
from flashcomm.hf.prequantized import PackedLinear, StoredExperts, StoredLinear, mark
from flashcomm.hf.styles.base import is_norm
from flashcomm.hf.styles.experts import is_plain_swiglu
from flashcomm.quantization.scheme import frozen

_STACKINGS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def fit_to_quantized(model: Any, weights: Weights, checkpoint: Checkpoint, format: Format) -> None:
    """Takes the tensors that it finds a place for out of `weights.unexpected`, and refuses any left in a layer."""
    placed: set[str] = set()
    quantized = [name for name, sources in weights.sources.items() if QuantizedWeight in map(type, sources)]
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in quantized):
        module, weight = model.get_submodule(owner), weights.tensors.get(f"{owner}.weight")
        if isinstance(weight, QuantizedWeight) and _can_hold(module, weight.layer):
            mark(module, weight.layer)
        elif stored := _stored_experts(module, owner, weights, checkpoint):
            mark(module, stored)
            placed.update(layer.bias.name for layer in stored.layers if isinstance(layer.bias, StoredTensor))
        elif not (isinstance(weight, QuantizedWeight) and _is_router(module)):
            raise format.refusal(f"quantised weights for {owner}, a {type(module).__name__}")

    for name in weights.unexpected:
        if name not in placed and _add_bias(model, weights, name, checkpoint.tensors[name]):
            placed.add(name)
    weights.unexpected = [name for name in weights.unexpected if name not in placed]
    modules = dict(model.named_modules())
    for name in weights.unexpected:  # such as a rotation; a whole layer that the model lacks is harmless
        target = weights.target_of(name)[0]
        layer = re.match(r".*?\.\d+(?=\.)", target)
        owner = layer[0] if layer else target.rpartition(".")[0]
        if owner in modules and (layer or not list(modules[owner].children())):
            raise format.refusal(f"'{name}'")


def _can_hold(module: nn.Module, layer: StoredLinear) -> bool:
    return type(module) is nn.Linear or (isinstance(module, nn.Embedding) and isinstance(layer, PackedLinear))


def _is_router(module: nn.Module) -> bool:
    """It multiplies by its weight itself, which is small, and so is read as real values."""
    return type(module).__name__.endswith(("Router", "Gate"))


def _stored_experts(module: nn.Module, owner: str, weights: Weights, checkpoint: Checkpoint) -> StoredExperts | None:
    """The layers of SiLU-gated experts that the checkpoint has one by one."""
    targets = f"{owner}.gate_up_proj", f"{owner}.down_proj"
    if not is_plain_swiglu(module) or any(weights.operations.get(name) not in _STACKINGS for name in targets):
        return None

    def layer(weight: StoredTensor) -> StoredLinear:
        if isinstance(weight, QuantizedWeight):
            return weight.layer
        return StoredLinear(weight, checkpoint.tensors.get(weight.name.removesuffix("weight") + "bias"))

    gate_up, down = ([layer(weight) for weight in weights.sources[name]] for name in targets)
    return StoredExperts(gate_up[: len(down)], gate_up[len(down) :], down) if len(gate_up) == 2 * len(down) else None


def _add_bias(model: Any, weights: Weights, name: str, bias: StoredTensor) -> bool:
    """Smoothing shifts a norm's output, and shifts it back in the next layers. So both may have gained a bias."""
    target = weights.target_of(name.removesuffix(".bias") + ".weight")[0]
    if not name.endswith(".bias") or not target.endswith(".weight") or target not in weights.tensors:
        return False
    owner = target.removesuffix(".weight")
    module: Any = model.get_submodule(owner)
    if not (type(module) is nn.Linear or is_norm(module)) or getattr(module, "bias", None) is not None:
        return False
    bias.check_is_float()
    weight: Tensor = module.weight
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"{bias} is {list(bias.shape)}, but its layer makes it {list(weight.shape[:1])}")
    attribute = "bias" if type(module) is nn.Linear else "added_bias"
    setattr(
        module if attribute == "bias" else mix_in(module, BiasedNorm), attribute, frozen(weight.new_empty(bias.shape))
    )
    weights.tensors[f"{owner}.{attribute}"] = bias
    return True

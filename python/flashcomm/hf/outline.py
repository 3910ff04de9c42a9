"""Finds a model's decoder and layers, and what the plan says of each member. It refuses what cannot be split."""

from typing import Any

import torch
from torch import nn

from flashcomm.hf import families
from flashcomm.hf.mixins import is_from_transformers
from flashcomm.hf.plan import Plan, roles_of, users_roles
from flashcomm.hf.styles.base import Role, Roles
from flashcomm.layers.base import ParallelLayer

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Outline:
    def __init__(self, model: Any, plan: Plan | None) -> None:
        self.model, self.title, config = model, type(model).__name__, getattr(model, "config", None)
        _check_is_not_wrapped(model)
        families.check_supported(config, self.title, has_plan=plan is not None)
        self.family, self.decoder = families.family_of(config), _decoder_of(model)
        self.names = {module: name for name, module in model.named_modules()}
        self._check_model()
        stacks = [stack for stack in self.decoder.children() if isinstance(stack, nn.ModuleList)]
        self.layers = [layer for stack in stacks for layer in stack if list(layer.children())]
        self._layer_prefixes = tuple(f"{self.names[layer]}." for layer in self.layers)
        # What the sweep has seen is transformers' own code under transformers' own plan.
        blocks = [block for layer in self.layers for block in layer.children()]
        self.is_tested_type = families.is_tested_type(config) and all(
            map(_is_known, [self.decoder, *self.layers, *blocks])
        )

        members = _member_names(self.decoder, self.names[self.decoder])
        self.roles = roles_of(families.USUAL_PLAN if self.is_tested_type else {}, filter(self.is_in_layer, members))
        self.roles |= roles_of(families.own_plan(config), members)
        self.given = users_roles({} if plan is None else plan, _member_names(model, ""))
        # transformers' plans gather a packed projection, since they cannot split it. We can.
        changes = {
            name: role
            for name, role in self.given.items()
            if self.roles.get(name) is not role and (self.roles.get(name), role) != (Role.PACKED, Role.GATHERED)
        }
        self.is_tested = self.is_tested_type and set(changes.values()) <= {Role.WHOLE}
        self.roles |= changes

    def _check_model(self) -> None:
        if any(isinstance(module, ParallelLayer) for module in self.names):
            raise ValueError(f"this {self.title} is parallelized already")
        if "forward" in vars(self.decoder) or "generate" in vars(self.model):
            raise ValueError(f"this {self.title} has a patched forward or generate, which flashcomm would replace")
        for name, parameter in self.model.named_parameters():
            if type(parameter) is not nn.Parameter or (parameter.dtype not in DTYPES and parameter.dim() > 0):
                kind = parameter.dtype if type(parameter) is nn.Parameter else f"a {type(parameter).__name__}"
                raise ValueError(f"{name} is {kind}, but flashcomm needs plain float32, bfloat16 or float16 weights")

    def roles_in(self, module: nn.Module) -> Roles:
        prefix = f"{self.names[module]}." if self.names[module] else ""
        members = [key for key, member in [*module._modules.items(), *module._parameters.items()] if member is not None]
        return {key: self.roles[prefix + key] for key in members if prefix + key in self.roles}

    def is_in_layer(self, name: str) -> bool:
        return name.startswith(self._layer_prefixes)


def _check_is_not_wrapped(model: Any) -> None:
    title = type(model).__name__
    if any(kind.__module__.startswith("peft.") for kind in type(model).__mro__) and hasattr(model, "peft_config"):
        adapters = ", ".join(f"'{name}' ({each.peft_type.value})" for name, each in model.peft_config.items())
        advice = "parallelize model.merge_and_unload() in its place"
        if any(each.is_prompt_learning for each in model.peft_config.values()):
            advice = "a learnt prompt or prefix cannot be merged into the weights, so run it on one device, with PEFT"
        raise ValueError(f"flashcomm cannot split a {title}, with the adapter {adapters}; {advice}")
    if hasattr(model, "get_decoder") and not hasattr(type(model), "get_decoder"):
        raise ValueError(f"this {title} wraps a transformers model; parallelize that model first, and then wrap it")


def _decoder_of(model: Any) -> Any:
    """The innermost transformers model that holds the text layers; for any other module, itself."""
    if not hasattr(model, "get_decoder"):
        return model
    inner = model.get_decoder()
    if inner is model and len(nested := [child for child in model.children() if hasattr(child, "get_decoder")]) == 1:
        inner = nested[0]  # Llama 4's causal model names itself
    return _decoder_of(inner) if inner is not model and hasattr(inner, "get_decoder") else model


def _is_known(module: nn.Module) -> bool:
    return is_from_transformers(module) or type(module).__module__.startswith("torch.nn.")


def _member_names(module: nn.Module, prefix: str) -> list[str]:
    """The names of a module's submodules, and of the parameters that are not a layer's weight or bias."""
    names = [name for name, _ in module.named_modules(prefix=prefix)]
    return names + [name for name, _ in module.named_parameters(prefix) if not name.endswith((".weight", ".bias"))]

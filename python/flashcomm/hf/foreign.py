"""Tells the code that the tests have seen from the user's own, which may compute anything under a familiar name."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from flashcomm.hf.mixins import original_class

_TESTED_PACKAGES = ("transformers", "torch", "torch_npu", "flashcomm", "kernels", "fla", "causal_conv1d")


def is_foreign_function(value: Any) -> bool:
    """A wrapper takes the `__module__` of what it wraps, but not its globals, which a compiler cannot read."""
    if not inspect.isfunction(value):
        return False
    return _is_foreign_name(value.__module__ if torch.compiler.is_compiling() else value.__globals__.get("__name__"))


def has_foreign_forward(module: nn.Module) -> bool:
    kinds: Any = type(module), original_class(module)
    return _is_foreign_name(kinds[0].__module__) or any(is_foreign_function(kind.forward) for kind in kinds)


def is_foreign(block: nn.Module) -> bool:
    """Whether a block runs a class or a function from elsewhere, or one of torch's that acts along a dimension."""
    for module in block.modules():
        functions = [getattr(module, "_apply_gate", None), *vars(module).values(), *code_of(original_class(module))]
        functions += [attention_function(vars(module).get("config"))] * hasattr(module, "is_causal")
        if has_foreign_forward(module) or any(is_foreign_function(getattr(f, "__func__", f)) for f in functions):
            return True
        if type(module).__module__ == "torch.nn.modules.activation" and hasattr(module, "dim"):
            return True
    return False


def code_of(kind: Any) -> Iterator[Any]:
    """A class's forward, and whatever of its file that names."""
    yield kind.forward
    if inspect.isfunction(forward := inspect.unwrap(kind.forward)):
        yield from map(forward.__globals__.get, forward.__code__.co_names)


def attention_function(config: Any) -> Any:
    """None for eager attention, which is in the model's own file."""
    if (name := getattr(config, "_attn_implementation", None)) is None:
        return None
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get(name)


def _is_foreign_name(name: str | None) -> bool:
    return (name or "").split(".")[0] not in _TESTED_PACKAGES

"""Adds behaviour to one module of a model by giving it a subclass.

The module keeps its attributes, its hooks and its class's name, and `super().forward` is transformers' own code.
Unlike a function stored on the instance, a subclass makes no reference cycle, so `del model` frees the weights.
"""

import functools
from typing import Any

from torch import nn


def extend(module: nn.Module, mixin: type, *, below: bool = False) -> Any:
    """Puts `mixin` above the module's class; or `below` it, where the class's own `super()` calls reach it."""
    base: type = type(module)
    module.__class__ = _subclass(base, mixin, below)
    return module


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get("_extends", type(module))


def is_from_transformers(module: nn.Module) -> bool:
    """False for a class from elsewhere, which may compute anything under a familiar name."""
    return original_class(module).__module__.startswith("transformers.")


@functools.cache
def _subclass(base: Any, mixin: Any, below: bool) -> type:
    # transformers reads the arguments that a module takes from the signature of its forward.
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (base if below else mixin).forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (base, mixin, below), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_extends": base}
    return type(base.__name__, (base, mixin) if below else (mixin, base), names | members)


def _new_instance(base: type, mixin: type, below: bool) -> Any:
    return object.__new__(_subclass(base, mixin, below))

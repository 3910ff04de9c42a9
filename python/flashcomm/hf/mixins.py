"""Adds behaviour to one module of a model by giving it a subclass.

The module keeps its attributes, its hooks and its class's name, and `super().forward` is transformers' own code.
Unlike a function stored on the instance, a subclass makes no reference cycle, so `del model` frees the weights.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def mix_in(module: nn.Module, mixin: type, *, below: bool = False) -> Any:
    """Puts `mixin` above the module's class; or `below` it, where the class's own `super()` calls reach it."""
    base: type = type(module)
    module.__class__ = _subclass(base, mixin, below)
    return module


def intercept(kind: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For a model, which must keep its class. `wrapper` gets the instance, its own method, and then the arguments."""
    own = vars(kind).get(name)

    @functools.wraps(getattr(kind, name))
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(super(kind, model), name) if own is None else own.__get__(model)
        return wrapper(model, original, *args, **kwargs)

    setattr(kind, name, method)


def original_class(module: nn.Module) -> type:
    return _lineage(type(module))[0]


def is_from_transformers(module: nn.Module) -> bool:
    """False for a class from elsewhere, which may compute anything under a familiar name."""
    return original_class(module).__module__.startswith("transformers.")


class PicklableClass:
    """Holds a class that may be one of our subclasses, which pickle cannot find by name."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getstate__(self) -> tuple[Any, ...]:
        return _lineage(self.value)

    def __setstate__(self, lineage: tuple[Any, ...]) -> None:
        self.value = _rebuild_class(*lineage)


@functools.cache
def _subclass(base: Any, mixin: Any, below: bool) -> type:
    # transformers reads the arguments that a module takes from the signature of its forward.
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (base if below else mixin).forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_instance, _lineage(type(self)), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_extends": (*_lineage(base), (mixin, below))}
    return type(base.__name__, (base, mixin) if below else (mixin, base), names | members)


def _lineage(kind: type) -> tuple[Any, ...]:
    """The original class, and then each mixin that was added to it, with whether it went below."""
    return kind.__dict__.get("_extends", (kind,))


def _rebuild_class(kind: type, *mixins: tuple[type, bool]) -> type:
    for mixin, below in mixins:
        kind = _subclass(kind, mixin, below)
    return kind


def _new_instance(*lineage: Any) -> Any:
    return object.__new__(_rebuild_class(*lineage))

"""Runs transformers' own forward of a block over merged, sharded projections."""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import pad

from flashcomm.context import FC1Context


class Rewired:
    """Stands in for a module as `self` in its own forward, with some attributes replaced for this one call."""

    def __init__(self, module: nn.Module, replaced: dict[str, Any]) -> None:
        self.__dict__.update(replaced)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def with_global(function: Any, name: str, value: Any) -> Any:
    """A copy of a transformers function, without its decorators, that sees `value` in place of one name of its module.

    If someone has patched the function or that name, it is the function itself.
    """
    return _with_global(function, name, value, getattr(sys.modules.get(function.__module__), name, None))


@functools.cache
def _with_global(function: Any, name: str, value: Any, present: Any) -> Any:
    def is_foreign(code: Any) -> bool:
        home = code.__globals__["__name__"] if isinstance(code, FunctionType) else type(code).__module__
        return home.partition(".")[0] not in ("transformers", "kernels")

    bare = inspect.unwrap(function, stop=is_foreign)
    if is_foreign(bare) or is_foreign(present):
        return function
    copy = FunctionType(bare.__code__, bare.__globals__ | {name: value}, None, bare.__defaults__, bare.__closure__)
    copy.__kwdefaults__ = bare.__kwdefaults__
    return copy


class Columns(NamedTuple):
    """Stands in for an input projection: picks its columns out of the merged projection's result, and pads them."""

    start: int
    stop: int
    before: int = 0
    after: int = 0

    def __call__(self, merged: Tensor) -> Tensor:
        picked = merged[..., self.start : self.stop]
        return pad(picked, (self.before, self.after)) if self.before or self.after else picked


class Output(NamedTuple):
    """Stands in for the output projection: drops the columns of blank heads, and passes the context on."""

    layer: nn.Module
    real: Columns | None
    ctx: FC1Context | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.layer(x if self.real is None else self.real(x), self.ctx)

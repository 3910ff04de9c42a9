"""Finds changes to rank 0's weights, modules and their settings, which the other ranks would not share."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.layers.base import ParallelLayer

_version_of = operator.attrgetter("_version")


class Writes:
    """Tells whether tensors have been written to since it was made. torch keeps no count for inference tensors."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._tensors = [value for value in values if isinstance(value, Tensor) and not value.is_inference()]
        self._versions = list(map(_version_of, self._tensors))

    def first(self) -> Tensor | None:
        if (now := list(map(_version_of, self._tensors))) == self._versions:
            return None
        return next(tensor for tensor, new, old in zip(self._tensors, now, self._versions, strict=True) if new != old)


class _CountedParameter(nn.Parameter):
    """Its version also counts the writes through `data`."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            torch.autograd.graph.increment_version(self)


class Snapshot:
    """What a module holds while all ranks agree. It has no reference to that module, which can therefore own it.

    It leaves out the buffers and settings of a module that may replace its own as it runs.
    """

    def __init__(self, root: nn.Module, prefix: str) -> None:
        modules = dict(root.named_modules(prefix=prefix))
        for parameter in root.parameters():
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _CountedParameter
        named = [(name, table) for name, module in modules.items() for table in _tables_of(module) if table]
        self._names, self._tables = [name for name, _ in named], [table for _, table in named]
        self._copies = [dict(table) for table in self._tables]
        self._writes = Writes(value for table in self._tables for value in table.values())
        watched = [(name, vars(m), key) for name, m in modules.items() if m is not root for key in _attributes_of(m)]
        self._owners, self._keys = [name for name, _, _ in watched], [key for _, _, key in watched]
        self._attributes = [attributes for _, attributes, _ in watched]
        self._values = self._read_attributes()

    def _read_attributes(self) -> list[Any]:
        return list(map(dict.get, self._attributes, self._keys))

    def change(self) -> str:
        """What has changed, or nothing."""
        values, written = self._read_attributes(), self._writes.first()
        with contextlib.suppress(RuntimeError, ValueError):  # `==` compares identities, and raises for different arrays
            if written is None and values == self._values and self._tables == self._copies:
                return ""
        for owner, key, now, before in zip(self._owners, self._keys, values, self._values, strict=True):
            if now is not before and not (isinstance(now, (int, float)) and now == before):
                return f"{owner}.{key} was replaced"
        for name, table, copy in zip(self._names, self._tables, self._copies, strict=True):
            for key in copy | table:
                if key not in table or table[key] is not copy.get(key):
                    return f"{name}.{key} was replaced, added or removed".lstrip(".")
                if written is not None and table[key] is written:
                    return f"{name}.{key} was written to".lstrip(".")
        return ""


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    return [module._modules, module._parameters, {} if _may_change_itself(module) else module._buffers]


def _attributes_of(module: nn.Module) -> list[str]:
    """Its `forward`, and its numbers, such as an attention's `scaling`. A parallel layer's only describe it."""
    keys = [] if "forward" in vars(module) else ["forward"]
    if _may_change_itself(module) or isinstance(module, ParallelLayer):
        return keys
    numbers = [key for key, value in vars(module).items() if isinstance(value, (int, float)) and key[0] != "_"]
    return keys + [key for key in numbers if key not in ("training", "gradient_checkpointing")]


def _may_change_itself(module: nn.Module) -> bool:
    """Whether all that it holds is transient, as a table of positions is that grows with the input."""
    if isinstance(rope_type := getattr(module, "rope_type", None), (str, dict)):
        return any(kind in str(rope_type) for kind in ("dynamic", "longrope"))
    buffers = {name for name, buffer in module._buffers.items() if buffer is not None}
    return not module._parameters and bool(buffers) and buffers <= module._non_persistent_buffers_set

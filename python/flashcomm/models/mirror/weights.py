"""Finds changes to rank 0's weights and modules, which the other ranks would not share."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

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

    It leaves out modules whose buffers are all transient, since a rotary embedding replaces its own as it runs.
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
        self._unpatched = {name: vars(m) for name, m in modules.items() if m is not root and "forward" not in vars(m)}

    def change(self) -> str:
        """What has changed, or nothing."""
        for name, attributes in self._unpatched.items():
            if "forward" in attributes:
                return f"{name}.forward was replaced"
        written = self._writes.first()
        with contextlib.suppress(RuntimeError):  # `==` compares identities, and raises for two different tensors
            if written is None and self._tables == self._copies:
                return ""
        for name, table, copy in zip(self._names, self._tables, self._copies, strict=True):
            for key in copy | table:
                if key not in table or table[key] is not copy.get(key):
                    return f"{name}.{key} was replaced, added or removed".lstrip(".")
                if written is not None and table[key] is written:
                    return f"{name}.{key} was written to".lstrip(".")
        return ""


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    has_stored_buffer = any(
        buffer is not None and name not in module._non_persistent_buffers_set
        for name, buffer in module._buffers.items()
    )
    return [module._modules, module._parameters, module._buffers if has_stored_buffer else {}]

"""The settings that the caller and the ranks both read: the configs, and the attributes of the outermost modules.

Either side may change them, as `generate` and `forward` both do with a vision model's `rope_deltas`. So each sends what
differs from the values that the two last had in common.
"""

import weakref
from typing import Any

from torch import nn

Changes = dict[tuple[str, str], Any]  # by a holder's path and a name; `...` stands for a deleted value


class Settings:
    def __init__(self, model: nn.Module, names: dict[str, list[str] | None]) -> None:
        """`names` are by the path of their holder, where None stands for all that it has."""
        self._holders: dict[str, tuple[Any, list[str] | None]] = {}
        for path in names:
            holder: Any = model
            for part in path.split(".") if path else ():
                holder = getattr(holder, part, None)
            if holder is not None:  # a module that a rank has replaced
                self._holders[path] = weakref.ref(holder), names[path]
        self._common = _copy(self._read())

    def changes(self) -> Changes:
        now = self._read()
        if _equal(now, self._common):
            return {}
        pairs = ((path, name) for path in now for name in now[path] | self._common[path])
        found = {(path, name): now[path].get(name, ...) for path, name in pairs}
        return {key: value for key, value in found.items() if not _equal(value, self._common[key[0]].get(key[1], ...))}

    def agree(self, changes: Changes) -> None:
        """Notes that both sides have these."""
        for (path, name), value in changes.items():
            _store(self._common[path], name, _copy(value))

    def apply(self, changes: Changes) -> None:
        for (path, name), value in changes.items():
            if path in self._holders and (holder := self._holders[path][0]()) is not None:
                if name == "training" and isinstance(holder, nn.Module):
                    holder.train(value)
                _store(vars(holder), name, value)
                self.agree({(path, name): value})

    def _read(self) -> dict[str, dict[str, Any]]:
        found = {}
        for path, (reference, names) in self._holders.items():
            if (holder := reference()) is not None:
                values = vars(holder)
                found[path] = values if names is None else {name: values[name] for name in names if name in values}
        return found


def _store(values: dict[str, Any], name: str, value: Any) -> None:
    if value is ...:
        dict.pop(values, name, None)
    else:
        dict.__setitem__(values, name, value)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_copy(each) for each in value]
    return set(value) if isinstance(value, set) else value


def _equal(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except (RuntimeError, ValueError):  # two tensors
        return False

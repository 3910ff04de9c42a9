"""The globals that the methods of a user's own classes read. The ranks have copies, which follow the caller's."""

import contextlib
import dis
import functools
import inspect
import pickle
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from flashcomm.hf.foreign import is_foreign_function
from flashcomm.ranks.pickling import dumps

Global = tuple[type, str, str]  # a class, the module of a function that it runs, and a name


class UserGlobals:
    def __init__(self, classes: list[type]) -> None:
        self._classes = [kind for kind in classes if any(_functions_of(kind))]
        # At first only numbers and words go. A table of a module that the ranks import may be shared with others.
        self._sent = {key: _state(value) for key, value in self._read() if not isinstance(value, (int, float, str))}

    def changes(self) -> dict[Global, bytes]:
        """Those since the last call, for `update_globals`."""
        now = {key: _state(value) for key, value in self._read()}
        before, self._sent = self._sent, now
        return {key: state for key, state in now.items() if state and state != before.get(key)}

    def _read(self) -> Iterator[tuple[Global, Any]]:
        for kind in self._classes:
            for function in _functions_of(kind):
                for name, value in _read_by(function).items():
                    if not isinstance(value, (ModuleType, type)):
                        yield (kind, function.__globals__.get("__name__"), name), value


def update_globals(changes: dict[Global, bytes]) -> None:
    for (kind, module, name), state in changes.items():
        value = pickle.loads(state)
        for function in list(_functions_of(kind)):
            if function.__globals__.get("__name__") == module:
                function.__globals__[name] = value


def _state(value: Any) -> bytes:
    with contextlib.suppress(TypeError, RuntimeError, pickle.PicklingError):  # such as a lock, which each has its own
        return dumps(value)
    return b""


def _functions_of(kind: type) -> Iterator[Any]:
    """The user's own among its methods, and those that they name."""
    found, seen = [getattr(each, "fget", getattr(each, "__func__", each)) for each in vars(kind).values()], set()
    while found:
        function = inspect.unwrap(each) if inspect.isfunction(each := found.pop()) else None
        if is_foreign_function(function) and function not in seen:
            seen.add(function)
            yield function
            found += _read_by(function).values()


def _read_by(function: Any) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}


@functools.cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return *own, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))

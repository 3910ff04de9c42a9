"""The code that a forward pass runs, which the ranks import for themselves and so without the caller's patches.

What the caller has registered with transformers under a new name is sent to them. Any other difference is an error.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, MutableMapping
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import transformers
from torch import nn

from flashcomm.hf.foreign import is_foreign_function
from flashcomm.ranks.caller.sealed import check_classes_unpatched
from flashcomm.ranks.caller.user_globals import UserGlobals
from flashcomm.ranks.pickling import dumps

_AUTO = "transformers.models.auto"
_REGISTRIES = {
    "ALL_ATTENTION_FUNCTIONS": "transformers.modeling_utils",
    "ALL_MASK_ATTENTION_FUNCTIONS": "transformers.masking_utils",
    "ROPE_INIT_FUNCTIONS": "transformers.modeling_rope_utils",
    "ACT2FN": "transformers.activations",
} | dict.fromkeys(
    ("CONFIG_MAPPING", "MODEL_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"), _AUTO
)
_FILES = ("transformers.integrations.sdpa_attention", "transformers.masking_utils", "torch.nn.functional")
_BASES = {
    base
    for kind in (transformers.PreTrainedModel, transformers.GenerationMixin, transformers.PretrainedConfig)
    for base in kind.__mro__
}
_SCALARS, _ABSENT = (int, float, str), (None, None)
Address = tuple[Any, Any]  # a module or a class, and an attribute; or the name of a registry, and a key


class Patches:
    def __init__(self, model: nn.Module, call: Callable[..., list[Any]]) -> None:
        """`call` is the `Link`'s."""
        self._call, self._classes = call, _classes_of(model)
        self._sizes = [len(vars(kind)) for kind in self._classes]
        self._attributes = list(dict.fromkeys(_attributes_of(self._classes)))
        self._globals = UserGlobals(self._classes)
        self._as_loaded: dict[Address, Any] = {}
        self._sent: dict[Address, Any] = {}
        self._stock: dict[Address, Any] = {}  # the entries that the ranks have by themselves
        self._allowed: Any = None
        self._changed: list[Address] = []  # at the last check
        entries = _entries()
        for address, theirs in zip(entries, call("fingerprints", list(entries))[0], strict=True):
            if theirs is not None:
                self._compare(address, entries[address], theirs)
                self._stock[address] = entries[address]
        self._send(entries)

    def check_after_loading(self) -> None:
        """Only now, since a model's constructor may itself replace functions of its file."""
        now = self._read()
        for address, theirs in zip(now, self._ask(list(now)), strict=True):
            if theirs is not None:
                self._compare(address, now[address][0], theirs)
        self._as_loaded = now

    def check(self) -> None:
        """A patch is allowed once the ranks have it too. So is a patch that only they have."""
        check_classes_unpatched()
        now, entries = self._read(), _entries()
        if (now, entries) == self._allowed:
            return self._send(entries)
        changed = {address: both[0] for address, both in now.items() if both != self._as_loaded.get(address, _ABSENT)}
        changed |= {key: entries.get(key) for key, before in self._stock.items() if entries.get(key) != before}
        self._ask([address for address in self._changed if address not in changed])  # a script's class travels with it
        self._changed = list(changed)
        for address, theirs in zip(changed, self._ask(list(changed)), strict=True):
            self._compare(address, changed[address], theirs)
        self._send(entries)
        self._allowed = now, entries

    def forget(self) -> None:
        """The ranks' code may have changed."""
        self._allowed = None

    def _read(self) -> dict[Address, tuple[Any, Any]]:
        """Each value, with the code that it has if it is a function."""
        if (sizes := [len(vars(kind)) for kind in self._classes]) != self._sizes:  # a class has a new member
            self._sizes = sizes
            self._attributes = list(dict.fromkeys([*self._attributes, *_attributes_of(self._classes)]))
        values = [getattr(owner, name, None) for owner, name in self._attributes]
        codes = [value.__code__ if type(value) is FunctionType else None for value in values]
        return dict(zip(self._attributes, zip(values, codes, strict=True), strict=True))

    def _ask(self, addresses: list[Address]) -> list[Any]:
        return self._call("fingerprints", addresses)[0] if addresses else []

    def _send(self, entries: dict[Address, Any]) -> None:
        """A script's function travels with the globals that it reads, so it goes again when those change."""
        own = {key: value for key, value in entries.items() if key not in self._stock}
        states = {key: dumps(value) if type(value) is FunctionType else value for key, value in own.items()}
        if new := {key: value for key, value in own.items() if self._sent.get(key) != states[key]}:
            self._call("register", new)
            self._sent |= states
        if changes := self._globals.changes():
            self._call("update_globals", changes)

    @staticmethod
    def _compare(address: Address, ours: Any, theirs: Any) -> None:
        if (None if ours is None else _fingerprint(ours)) != theirs:
            owner, name = address
            raise RuntimeError(
                (f"{owner}[{name!r}]" if isinstance(owner, str) else f"{owner.__name__}.{name}")
                + " is patched in this process, but the model runs in its ranks' processes. Load the model without the "
                "patch, and apply it with model.on_ranks(function); or patch and load inside flashcomm.launch"
            )


def fingerprints(addresses: list[Address]) -> list[Any]:
    entries = _entries()
    found = (entries.get(each) if isinstance(each[0], str) else getattr(*each, None) for each in addresses)
    return [None if value is None else _fingerprint(value) for value in found]


def register(entries: dict[Address, Any]) -> None:
    for (name, key), value in entries.items():
        getattr(registry := _registry(name), "register", registry.__setitem__)(key, value)


def _registry(name: str) -> MutableMapping[Any, Any]:
    registry = getattr(sys.modules.get(_REGISTRIES[name]) or import_module(_REGISTRIES[name]), name)
    return registry._extra_content if _REGISTRIES[name] == _AUTO else registry


def _entries() -> dict[Address, Any]:
    found: dict[Address, Any] = {}
    for name in _REGISTRIES:
        registry = _registry(name)  # ACT2FN is a dict whose own methods make new modules
        found |= {
            (name, key): value
            for key, value in (dict if isinstance(registry, dict) else type(registry)).items(registry)
        }
    return found


def _classes_of(model: nn.Module) -> list[type]:
    """Those of its modules and configs, without the bases that every model has."""
    configs = [each for module in model.modules() if (each := vars(module).get("config")) is not None]
    kinds = (base for each in (*model.modules(), *configs) for base in type(each).__mro__)
    return [kind for kind in dict.fromkeys(kinds) if kind not in _BASES]


def _attributes_of(classes: list[type]) -> Iterator[Address]:
    """Leaves out what every model has, such as `generate`, which the ranks do not run."""
    common = {name for base in _BASES for name in vars(base)} - {"__init__"} | {"on_ranks"}
    files = dict.fromkeys(_FILES)
    for kind in classes:
        is_module = issubclass(kind, nn.Module)
        yield from ((kind, name) for name in ("forward", "__call__") if is_module)
        for name, value in vars(kind).items() if not kind.__module__.startswith("torch.") else ():
            is_setting = name[0] != "_" and isinstance(value, (property, *_SCALARS))
            if name not in common and (is_setting or (is_module and callable(value))):
                yield kind, name
        if is_module and kind.__module__.startswith("transformers.models."):
            files[kind.__module__] = None
    for file in map(import_module, files):
        yield from ((file, name) for name, value in vars(file).items() if callable(value))
    caches = import_module("transformers.cache_utils")
    yield from ((kind, "update") for kind in vars(caches).values() if "update" in getattr(kind, "__dict__", ()))


def _fingerprint(value: Any) -> Any:
    """Equal in two processes that run the same code."""
    if isinstance(value, type):
        return value.__module__, value.__name__
    if isinstance(value, _SCALARS):
        return repr(value)
    value = value.fget if isinstance(value, property) else value
    code, inner = getattr(value, "__code__", None), getattr(value, "__wrapped__", None)
    own = (code.co_firstlineno, code.co_code, code.co_names) if isinstance(code, CodeType) else type(value).__name__
    return own, inner and _fingerprint(inner), is_foreign_function(value) and _constants_of(value)


def _constants_of(function: Any) -> list[str]:
    """What tells apart two patches that were made from the same lines."""
    held = inspect.getclosurevars(function).nonlocals.values()
    values = *function.__code__.co_consts, *(function.__defaults__ or ()), *held
    return [repr(value) for value in values if isinstance(value, _SCALARS)]

"""The code that a forward pass runs, which the ranks import for themselves and so without the caller's patches.

What the caller has registered with transformers under a new name is sent to them. Any other difference is an error.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from importlib import import_module
from types import CodeType
from typing import Any

import torch
import transformers
from torch import nn

_AUTO = "transformers.models.auto"
_REGISTRIES = {
    "ALL_ATTENTION_FUNCTIONS": "transformers.modeling_utils",
    "ALL_MASK_ATTENTION_FUNCTIONS": "transformers.masking_utils",
    "ROPE_INIT_FUNCTIONS": "transformers.modeling_rope_utils",
    "ACT2FN": "transformers.activations",
} | dict.fromkeys(
    ("CONFIG_MAPPING", "MODEL_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"), _AUTO
)
_ATTENTION_FILES = ("transformers.integrations.sdpa_attention", "transformers.masking_utils")
Address = tuple[Any, Any]  # a module or a class, and an attribute; or the name of a registry, and a key


class Patches:
    def __init__(self, model: nn.Module, call: Callable[..., list[Any]]) -> None:
        """`call` is the `Link`'s."""
        self._call, self._attributes = call, list(dict.fromkeys(_attributes_of(model)))
        self._getters = [partial(getattr, owner, name, None) for owner, name in self._attributes]
        self._as_loaded: list[Any] = [None] * len(self._attributes)
        self._sent: dict[Address, Any] = {}
        self._stock: dict[Address, Any] = {}  # the entries that the ranks have by themselves
        self._allowed: Any = None
        entries = _entries()
        for address, theirs in zip(entries, call("fingerprints", list(entries))[0], strict=True):
            if theirs is not None:
                self._compare(address, entries[address], theirs)
                self._stock[address] = entries[address]
        self._send(entries)

    def check_after_loading(self) -> None:
        """Only now, since a model's constructor may itself replace functions of its file."""
        now = [get() for get in self._getters]
        for address, value, theirs in zip(self._attributes, now, self._ask(self._attributes), strict=True):
            if theirs is not None:
                self._compare(address, value, theirs)
        self._as_loaded = now

    def check(self) -> None:
        """A patch is allowed once the ranks have it too. So is a patch that only they have."""
        now, entries = [get() for get in self._getters], _entries()
        if (now, entries) == self._allowed:
            return
        pairs = zip(self._attributes, now, self._as_loaded, strict=True)
        changed = {address: value for address, value, before in pairs if value != before}
        changed |= {key: entries.get(key) for key, before in self._stock.items() if entries.get(key) != before}
        for address, theirs in zip(changed, self._ask(list(changed)), strict=True):
            self._compare(address, changed[address], theirs)
        self._send(entries)
        self._allowed = now, entries

    def forget(self) -> None:
        """The ranks' code may have changed."""
        self._allowed = None

    def _ask(self, addresses: list[Address]) -> list[Any]:
        return self._call("fingerprints", addresses)[0] if addresses else []

    def _send(self, entries: dict[Address, Any]) -> None:
        if new := {
            key: value for key, value in entries.items() if key not in self._stock and self._sent.get(key) != value
        }:
            self._call("register", new)
            self._sent |= new

    @staticmethod
    def _compare(address: Address, ours: Any, theirs: Any) -> None:
        if _fingerprint(ours) != theirs:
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


def _attributes_of(model: nn.Module) -> Iterator[Address]:
    """Leaves out what every model has, such as `generate`, which the ranks do not run."""
    bases = {*transformers.PreTrainedModel.__mro__, transformers.GenerationMixin, *transformers.GenerationMixin.__mro__}
    common = {name for base in bases for name in vars(base)} - {"__init__"}
    files = dict.fromkeys(_ATTENTION_FILES)
    for kind in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__ if base not in bases):
        yield from ((kind, name) for name in ("forward", "__call__"))
        if not kind.__module__.startswith("torch."):
            yield from ((kind, name) for name, value in vars(kind).items() if callable(value) and name not in common)
        if kind.__module__.startswith("transformers.models."):
            files[kind.__module__] = None
    for file in map(import_module, files):
        yield from ((file, name) for name, value in vars(file).items() if callable(value))
    caches = import_module("transformers.cache_utils")
    yield from ((kind, "update") for kind in vars(caches).values() if "update" in getattr(kind, "__dict__", ()))
    yield torch.nn.functional, "scaled_dot_product_attention"


def _fingerprint(value: Any) -> Any:
    """Equal in two processes that run the same code."""
    if isinstance(value, type):
        return value.__module__, value.__name__
    code, inner = getattr(value, "__code__", None), getattr(value, "__wrapped__", None)
    own = (code.co_firstlineno, code.co_code, code.co_names) if isinstance(code, CodeType) else type(value).__name__
    return own, inner and _fingerprint(inner)

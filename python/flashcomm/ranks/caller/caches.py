"""The caller's cache holds no keys or values. Each rank has its own heads, and the cache stands for all of them."""

import copy
import itertools
import weakref
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from transformers import Cache

from flashcomm.hf.lockstep import cached_tokens
from flashcomm.ranks.caller.sealed import add_mixin, refuse, refuse_copy, seal

if TYPE_CHECKING:
    from flashcomm.ranks.caller.link import Link

_EDITS = (
    "crop",
    "reset",
    "reorder_cache",
    "batch_select_indices",
    "batch_repeat_interleave",
    "activate_past_recording",
)
_new_key = itertools.count().__next__


def options_of(cache: Cache) -> dict[str, Any]:
    """Its own numbers and words, such as a subclass may have. They are alike on all ranks."""
    return {key: value for key, value in vars(cache).items() if isinstance(value, (int, float, str)) and key[0] != "_"}


def is_filled(value: Any) -> bool:
    """Whether it is a cache that has been through a forward pass."""
    return "_flashcomm_parts" in getattr(value, "__dict__", ())


class CachesOfCall:
    """The caller's end of one call's messages."""

    def __init__(self, link: "Link") -> None:
        self.device, self._link = link.device, link
        self._caches: dict[Hashable, Cache] = {}

    def refer(self, cache: Cache) -> tuple[Any, ...]:
        parts: Parts | None = vars(cache).get("_flashcomm_parts")
        if parts is None and not cached_tokens(cache):
            self._caches[key := _new_key()] = cache
            return key, len(cache.layers), vars(cache), type(cache)
        if parts is None or parts.link is not self._link:
            raise _unusable("this model did not fill it")
        if cache.layers != vars(cache)["_flashcomm_layers"]:
            raise _unusable("its layers were replaced; edit it with its own methods, or inside model.on_ranks")
        if not parts.is_sound:
            raise _unusable("a call that was writing to it failed")
        self._caches[parts.key] = cache
        changed = {name: value for name, value in options_of(cache).items() if parts.options.get(name) != value}
        return parts.key, len(cache.layers), changed

    def begin(self) -> None:
        for cache in self._caches.values():
            if parts := vars(cache).get("_flashcomm_parts"):
                parts.is_sound = False

    def resolve(self, *reference: Any) -> Cache:
        key, length, options, kind, layer_kinds = reference
        if (cache := self._caches.get(key)) is None:
            cache = self._caches[key] = object.__new__(kind)
            Cache.__init__(cache, layers=[])
        values = vars(cache)
        if (parts := values.get("_flashcomm_parts")) is None:
            parts = values["_flashcomm_parts"] = Parts(self._link, key)
            values |= {name: partial(parts.edit, name) for name in _EDITS if hasattr(cache, name)}
            values["get_seq_length"] = parts.get_seq_length
            cache.layers[:] = values["_flashcomm_layers"] = [parts.adopt(*each) for each in enumerate(cache.layers)]
        for index in range(len(cache.layers), len(layer_kinds)):
            cache.layers.append(parts.adopt(index, object.__new__(layer_kinds[index])))
            values["_flashcomm_layers"].append(cache.layers[-1])
        values |= options
        parts.length, parts.options, parts.is_sound = length, options, True
        return cache


class Parts:
    """What the ranks hold of one cache. They drop it when this is gone."""

    __reduce_ex__ = refuse_copy

    def __init__(self, link: "Link", key: Hashable) -> None:
        self.link, self.key, self.is_sound = link, key, False
        self.length: Any = 0
        self.options: dict[str, Any] = {}
        weakref.finalize(self, link.note, key).atexit = False

    def adopt(self, index: int, layer: Any) -> Any:
        vars(layer).clear()
        vars(layer).update(_parts=self, _index=index)
        add_mixin(layer, _Layer)
        return layer

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.read(layer_idx, "get_seq_length", ()) if layer_idx else self.length

    def read(self, index: int, name: str, args: tuple[Any, ...] | None = None) -> Any:
        """An attribute of rank 0's layer, or with `args` what its method returns."""
        found = self.link.call("read_cache", self.key, index, name, args)[0]
        if not found:
            raise AttributeError(name)
        return seal(found[0], f"a cache's {name}")

    def edit(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        was_sound, self.is_sound = self.is_sound, False
        self.length = self.link.call("edit_cache", self.key, method, args, kwargs)[0]
        self.is_sound = was_sound or method == "reset"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parts":
        other = Parts(self.link, _new_key())
        self.link.call("copy_cache", self.key, other.key)
        other.is_sound, other.length, other.options = self.is_sound, self.length, self.options
        return other


class _Layer:
    """Mixed into a layer of a cache, whose attributes are then rank 0's. Its tensors have only their shapes."""

    _parts: Parts
    _index: int
    __reduce_ex__ = refuse_copy

    def __getattr__(self, name: str) -> Any:
        return self._parts.read(self._index, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"a cache's {name} cannot be changed")

    def get_seq_length(self) -> Any:
        return self._parts.get_seq_length(self._index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = object.__new__(type(self))
        vars(other).update(_parts=copy.deepcopy(self._parts, memo), _index=self._index)
        return other


def _unusable(why: str) -> ValueError:
    return ValueError(f"each rank holds its own heads of a cache, and this one cannot be continued: {why}")

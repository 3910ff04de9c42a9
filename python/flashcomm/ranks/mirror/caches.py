"""A cache that the caller holds has only rank 0's heads. The other ranks keep their parts of it, under a number."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import Cache

from flashcomm.ranks.mirror.weights import Writes

METHODS = (
    "activate_past_recording",
    "batch_repeat_interleave",
    "batch_select_indices",
    "crop",
    "reorder_cache",
    "reset",
)
_ATTRIBUTE = "_flashcomm_parts"
new_number = itertools.count().__next__


class OtherParts:
    """Stored on a cache, it has the other ranks repeat what its `METHODS`, `deepcopy` and `del` do to it."""

    def __init__(self, cache: Cache, number: int, tell: Callable[..., None]) -> None:
        self.number, self.tell = number, tell
        self._cache: Callable[[], Any] = weakref.ref(cache)
        self._contents: _Contents | None = None  # as the ranks last had it in common; None after a failed call
        weakref.finalize(cache, tell, "drop_cache", number).atexit = False

    @classmethod
    def attach(cls, cache: Cache, number: int, tell: Callable[..., None]) -> "OtherParts":
        parts = vars(cache)[_ATTRIBUTE] = cls(cache, number, tell)
        vars(cache).update({name: functools.partial(parts._repeat, name) for name in METHODS if hasattr(cache, name)})
        return parts

    @classmethod
    def of(cls, cache: Cache, tell: Callable[..., None]) -> "OtherParts | None":
        """None for an empty cache that the other ranks have yet to be sent. Refuses one that they do not have."""
        parts: OtherParts | None = vars(cache).get(_ATTRIBUTE)
        if parts is None and not cache.get_seq_length():
            return None
        if parts is None or parts.tell != tell:
            raise _unusable("this model did not fill it")
        if parts._cache() is not cache:
            raise _unusable("it is a shallow copy; use copy.deepcopy")
        if parts._contents is None:
            raise _unusable("a call that was writing to it failed, or it was edited by hand")
        if not parts._is_intact():
            raise _unusable(f"it was edited other than by its methods {', '.join(METHODS[1:])}")
        return parts

    def begin_call(self) -> None:
        self._contents = None

    def end_call(self) -> None:
        self._contents = _Contents(self._cache().layers)

    def _is_intact(self) -> bool:
        return self._contents is not None and self._contents.are_still_in(self._cache().layers)

    def _repeat(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        cache, was_intact = self._cache(), self._is_intact()
        self.begin_call()
        result = getattr(type(cache), method)(cache, *args, **kwargs)
        self.tell("edit_cache", self.number, method, args, kwargs, torch.is_inference_mode_enabled())
        if was_intact or (method == "reset" and not cache.get_seq_length()):
            self.end_call()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "OtherParts":
        if id(self._cache()) not in memo:
            raise _unusable("it is a shallow copy; use copy.deepcopy on the original")
        copy = OtherParts(memo[id(self._cache())], new_number(), self.tell)
        if self._is_intact():
            # `deepcopy` has copied the layers by now, since they were stored on the cache before this object was.
            copy._contents = _Contents(memo[id(self._cache().layers)])
        self.tell("copy_cache", self.number, copy.number, torch.is_inference_mode_enabled())
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("this cache cannot be saved: it holds only rank 0's heads, and other processes hold the rest")


class _Contents:
    def __init__(self, layers: list[Any]) -> None:
        self._values = _values_in(layers)
        self._writes = Writes(value for value in self._values if type(value) is torch.Tensor)

    def are_still_in(self, layers: list[Any]) -> bool:
        now = _values_in(layers)
        is_same = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        return is_same and self._writes.first() is None


def _values_in(layers: list[Any]) -> list[Any]:
    """A recurrent layer keeps its states in dicts."""
    values = [value for layer in layers for value in vars(layer).values()]
    return values + [state for value in values if type(value) is dict for state in value.values()]


def _unusable(why: str) -> ValueError:
    return ValueError(f"each rank holds its own heads of a cache, and this one cannot be continued: {why}")

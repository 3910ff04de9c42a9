"""transformers' own caches, as the memory of csrc/decoder/inputs.h. What the decoder cannot write itself it calls."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashcomm.hf.native.description import Attention, GatedDelta

NONE, SLOTS, HOST, HOST_APPENDING, FOREIGN = range(5)


class Inputs(NamedTuple):
    memory: int
    mask: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    holder: Any = None  # the cache's layer, whose `keys` and `values` are the slots
    window: int = 0
    keep: int = 0  # how many positions the holder keeps afterwards; 0 for all
    conv_state: Tensor | None = None
    state: Tensor | None = None
    sequences: tuple[Any, ...] = ()  # the inputs of each, if each has a cache of its own


class _Classes(NamedTuple):
    cache: Any
    full: Any
    sliding: Any
    recurrent: Any


@functools.cache
def _classes() -> _Classes:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

    return _Classes(DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)


def watched_code() -> list[Any]:
    """The caches' methods that the decoder stands in for."""
    cache, full, sliding, recurrent = _classes()
    return [cache.update, full.update, sliding.update, recurrent.update_conv_state, recurrent.update_recurrent_state]


def has_slots(cache: Any) -> bool:
    """Whether the decoder writes all of this cache itself, in a decode step on the CPU."""
    plain, *kinds = _classes()
    return type(cache) is plain and all(
        type(layer) in kinds and getattr(layer, "sliding_window", 2) > 1 for layer in cache.layers
    )


class CacheInPass:
    """A cache, or None, for one run of the decoder over `length` new tokens of `batch` sequences."""

    def __init__(self, cache: Any, like: Tensor, batch: int, length: int) -> None:
        self._cache, self._like, self._batch, self._length = cache, like, batch, length
        plain, self._full, self._sliding, self._recurrent = _classes()
        self._is_plain = type(cache) is plain and not cache.offloading and "update" not in vars(cache)
        self._windows: list[tuple[Any, int]] = []  # sliding layers, and how many tokens each had seen
        self._counts: list[Tensor] = []  # the same of recurrent ones

    def for_attention(self, index: int, heads: Attention, mask: Tensor | None, cos: Tensor, sin: Tensor) -> Inputs:
        cache = self._cache
        if not self._is_plain:
            return Inputs(NONE if cache is None else HOST, mask, cos, sin)
        layer = cache.layers[index] if index < len(cache.layers) else None
        kind = cache.layer_class_to_replicate if layer is None else type(layer)
        if kind not in (self._full, self._sliding) or (layer is not None and "update" in layer.__dict__):
            return Inputs(HOST, mask, cos, sin)
        if not self._like.is_cpu:
            return Inputs(HOST_APPENDING if kind is self._full else HOST, mask, cos, sin)
        if layer is None or not layer.is_initialized:
            nothing = self._like.new_empty(self._batch, len(heads.served), 0, heads.width)
            cache.update(nothing, nothing, index)
            layer = cache.layers[index]
        if kind is self._full:
            return Inputs(SLOTS, mask, cos, sin, layer)
        window = layer.sliding_window - 1
        if self._length > window:  # slots for all of a long prompt would be held in every layer at once
            return Inputs(HOST, mask, cos, sin)
        self._windows.append((layer, layer.cumulative_length))
        return Inputs(SLOTS, mask, cos, sin, layer, window, 0 if getattr(layer, "record_past", False) else window)

    def update(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        seen = self._cache.update(keys, values, index)
        layer: Any = self._cache.layers[index] if self._is_plain and keys.is_cpu else None
        if type(layer) is self._sliding:  # its window is a view, which would hold all the rest
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return seen

    def for_delta(self, index: int, heads: GatedDelta, mask: Tensor | None) -> Inputs:
        if mask is not None:
            if mask.is_floating_point() or mask.shape != (self._batch, self._length):
                return Inputs(FOREIGN)
            mask = mask.bool().contiguous()
        if (cache := self._cache) is None:
            return Inputs(NONE, mask)
        layer = cache.layers[index]
        if type(layer) is not self._recurrent or layer.record_past or cache.offloading:
            return Inputs(FOREIGN)
        if not layer.has_previous_state[0]:
            channels, _, taps = heads.conv.shape
            sizes = len(heads.a_log), heads.key_width, len(heads.norm.weight)
            cache.update_conv_state(self._like.new_zeros(self._batch, channels, taps), index, conv_kernel_size=taps)
            cache.update_recurrent_state(self._like.new_zeros(self._batch, *sizes, dtype=torch.float32), index)
            layer.cumulative_length_linear.sub_(taps)  # it took those zeros for tokens
        conv_state, state = layer.conv_states[0], layer.recurrent_states[0]
        if not (conv_state.is_contiguous() and state.is_contiguous() and conv_state.dtype is self._like.dtype):
            return Inputs(FOREIGN)
        self._counts.append(layer.cumulative_length_linear)
        return Inputs(SLOTS, mask, conv_state=conv_state, state=state)

    def count_tokens(self) -> None:
        """Once the decoder has run."""
        for layer, before in self._windows:
            layer.cumulative_length = before + self._length
        if self._counts:
            torch._foreach_add_(self._counts, self._length)

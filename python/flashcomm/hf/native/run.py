"""One forward pass on the native decoder.

transformers' own forward still calls each layer, with the mask and the rotary tables that it has made for it. Those
calls are only noted, until one comes whose result somebody needs. The decoder then runs them all.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashcomm.context import FC1Context
from flashcomm.hf.native.binding import Binding
from flashcomm.hf.native.caches import FOREIGN, SLOTS, CacheInPass, Inputs
from flashcomm.hf.native.description import Attention

Call = dict[str, Any]  # the keywords of a layer

# Those that the decoder heeds, or that it knows do not change the result.
_KNOWN_KEYWORDS = {
    *("attention_mask", "position_embeddings", "position_ids", "cache_position", "cache", "past_key_values"),
    *("use_cache", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


def cache_in(kwargs: Call) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


class NativeRun:
    def __init__(
        self, binding: Binding, is_eager: bool, joins: bool, ends: tuple[int, ...], caches: Sequence[Any]
    ) -> None:
        """Unless layers may be joined, each runs as it is called. The output of those in `ends` is needed anyway.

        With `caches`, each sequence has one token and a cache of its own, of which transformers knows nothing.
        """
        self.binding, self._is_eager, self._ends, self._caches = binding, is_eager, ends, caches
        self.joins = binding.joins if joins and binding.is_in_order else [False] * len(binding.layers)
        self.parts = 1
        self._noted: list[Call] = []
        self._input: Tensor | None = None
        self._angles: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}  # each sequence's cos and sin, by the cos of all

    def note(self, index: int, x: Tensor, call: Call) -> list[Call] | None:
        """Returns the calls up to this one, if they must run now."""
        if self._noted and x is not self._input:
            raise RuntimeError("the decoder no longer calls its layers as it did when the fast route was probed")
        self._input = x
        self._noted.append(call)
        if index not in self._ends and self.joins[index + 1]:
            return None
        noted, self._noted, self._input = self._noted, [], None
        return noted

    def run(self, first: int, x: Tensor, calls: list[Call], ctx: FC1Context | None) -> Tensor | None:
        """The output of the layers from `first` on; None if they must take the general route."""
        binding, (batch, length) = self.binding, x.shape[:2] if ctx is None else ctx.shape
        if not self._takes(first, x, calls, length):
            return None
        cache, inputs = CacheInPass(cache_in(calls[0]), x, batch, length), []
        apart = [CacheInPass(each, x, 1, 1) for each in self._caches]
        for index, call in enumerate(calls, first):
            heads, place, mask = binding.mixer_of(index), binding.mixers[index].layer_idx, call.get("attention_mask")
            if apart:
                inputs.append(Inputs(SLOTS, sequences=self._inputs_apart(apart, heads, place, call)))
            elif isinstance(heads, Attention) and self._fits(mask, x, length):
                inputs.append(cache.for_attention(place, heads, mask, *call["position_embeddings"]))
            else:
                is_delta = heads is not None and not isinstance(heads, Attention)
                inputs.append(cache.for_delta(place, heads, mask) if is_delta else Inputs(FOREIGN))  # type: ignore[arg-type]
        fc1 = (0, 1) if ctx is None else (ctx.num_tokens, ctx.align)
        out = binding.native.run(x, first, inputs, _Host(binding, first, calls, cache), batch, length, *fc1, self.parts)
        for each in (cache, *apart):
            each.count_tokens()
        return out

    def _inputs_apart(self, caches: list[CacheInPass], heads: Any, place: int, call: Call) -> tuple[Inputs, ...]:
        """They need no mask: a cache holds just the keys that its next token sees."""
        if not isinstance(heads, Attention):
            return tuple(cache.for_delta(place, heads, None) for cache in caches)
        cos, sin = call["position_embeddings"]
        if cos not in self._angles:
            self._angles[cos] = list(zip(cos.split(1), sin.split(1), strict=True))
        pairs = zip(caches, self._angles[cos], strict=True)
        return tuple(cache.for_attention(place, heads, None, *angles) for cache, angles in pairs)

    def _takes(self, first: int, x: Tensor, calls: list[Call], length: int) -> bool:
        described, call = self.binding.described[first], calls[0]
        if described is None or x.requires_grad or not x.numel() or x.dtype is not described.mixer.before.weight.dtype:
            return False
        if any(call[key] is not None for key in call.keys() - _KNOWN_KEYWORDS):
            return False
        # Where a hook has run since the pass began, it may have changed the model.
        return (first == 0 and self.joins[0]) or self.binding.snapshot.is_current()

    def _fits(self, mask: Tensor | None, x: Tensor, length: int) -> bool:
        if mask is None:
            return length == 1 or not self._is_eager  # which would not be causal
        return (
            mask.dim() == 4
            and mask.shape[1] == 1
            and mask.dtype in (x.dtype, torch.float32 if self._is_eager else torch.bool)
        )


class _Host:
    """What the decoder calls back; see csrc/decoder/inputs.h."""

    def __init__(self, binding: Binding, first: int, calls: list[Call], cache: CacheInPass) -> None:
        self._binding, self._first, self._calls, self._cache = binding, first, calls, cache

    def call_block(self, index: int, is_mixer: bool, normed: Tensor) -> Tensor:
        layer, call = self._binding.layers[index], self._calls[index - self._first]
        if not is_mixer:
            return layer.mlp(normed)
        if hasattr(layer, "self_attn"):
            return layer.self_attn(hidden_states=normed, **call)[0]
        keyword = "cache" if "cache" in inspect.signature(layer.linear_attn.forward).parameters else "cache_params"
        return layer.linear_attn(
            hidden_states=normed, attention_mask=call.get("attention_mask"), **{keyword: cache_in(call)}
        )

    def update_cache(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._cache.update(self._binding.mixers[index].layer_idx, keys, values)

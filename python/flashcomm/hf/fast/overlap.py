"""A prefill cut into parts by position, so that one part's sum travels while another part is computed.

A later part attends after the earlier ones have written their keys, as in a chunked prefill. A block that cannot be
cut, such as a recurrent one or a mixture of experts, waits for all the parts and runs on all tokens.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashcomm._group import GroupInfo
from flashcomm.config import Config
from flashcomm.context import thresholds_for
from flashcomm.hf.fast.layer import FastLayer, any_real, cache_in

_finish_block = torch.ops.flashcomm._finish_block.default

# Each part reads all the weights again, so it needs enough tokens to keep the matmuls at their full speed. With only
# two parts, a sum must often hide behind one attention, which is the shorter block.
CPU_MIN_TOKENS, _CPU_PART_TOKENS, _PART_TOKENS, _MAX_PARTS = 256, 64, 256, 4


def wants_overlap(shape: tuple[int, ...], tp: GroupInfo, config: Config, device_type: str) -> tuple[bool, str]:
    """Whether a pass over `(batch, length)` tokens should be cut, and why. All ranks get the same answer."""
    tokens = math.prod(shape)
    if shape[-1] < 2 or tokens == 0:
        return False, "a decode step cannot be cut"
    if config.overlap != "auto":
        return config.overlap == "on", f"overlap is {config.overlap}"
    if tp.size == 1:
        return False, "one rank has nothing to send"
    if config.fc1 == "on" or (config.fc1 == "auto" and config.fc1_min_tokens is not None):
        return False, "FC1 has been asked for"
    known = thresholds_for(tp.name, device_type)
    if known.overlap >= 0 and tokens <= known.reach:
        return tokens >= known.overlap, "the tuned profile decides"
    if not known.crosses_links:
        return False, "it gains nothing where the ranks share memory"
    if device_type != "cpu":
        return False, "on an accelerator, auto takes it only from a tuned profile"
    return tokens >= CPU_MIN_TOKENS, f"auto takes it from {CPU_MIN_TOKENS} tokens"


def overlap_obstacle(layers: Sequence[Any], config: Config, cache: Any) -> str:
    """Why this rank's layers keep a pass from being cut; or nothing."""
    for layer in layers:
        fast: FastLayer | None = layer._fast
        if fast is None or fast.obstacle():
            return "a layer is not on the fast route"
        if fast.own_hooks[0] or any_real(fast.own_hooks[1]) or "forward" in layer.__dict__:
            return "a layer has a hook, which must see whole results"
        if config.overlap == "auto" and not (fast.has_mlp and _can_cut_attention(fast, cache)):
            return "some of its blocks cannot be cut, so auto leaves it to FC1"
    return ""


def _can_cut_attention(fast: FastLayer, cache: Any) -> bool:
    return fast.attention is not None and (cache is None or fast.only_appends_to(cache))


class Overlap:
    """The residual stream of one pass, in parts whose last sums may still be on their way."""

    def __init__(self, x: Tensor, group_name: str) -> None:
        batch, length = x.shape[:2]
        part_tokens = _CPU_PART_TOKENS if x.is_cpu else _PART_TOKENS
        count = min(max(batch * length // part_tokens, 2), _MAX_PARTS, length)
        self._spans = list(itertools.pairwise(part * length // count for part in range(count + 1)))
        self._group_name = group_name
        self._masks: dict[tuple[int, int], tuple[Any, list[Tensor | None] | None]] = {}
        self._whole = x  # what the decoder is handed; out of date while there are parts
        self._parts: list[tuple[Tensor, Tensor | None]] = []  # each part's residual, and the sum that it awaits

    def run_layer(self, fast: FastLayer, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Returns what the next layer must be given. Only `join` returns the real output."""
        self._receive(x)
        if (inputs := self._attention_inputs(fast, kwargs)) is None:
            self._whole = fast.first_block(self.join(x), kwargs)
        else:
            self._start_each(lambda index, part: fast.first_block(part, inputs[index], deferred=True))
        if fast.has_mlp:
            self._start_each(lambda _, part: fast.second_block(part, deferred=True))
        else:
            self._whole = fast.second_block(self.join(self._whole))
        return self._whole

    def join(self, x: Tensor) -> Tensor:
        """What `x`, the last layer's result, stands for: the stream for all tokens, with every sum added."""
        self._receive(x)
        if self._parts:
            self._whole, self._parts = torch.cat([self._finish(*part) for part in self._parts], 1), []
        return self._whole

    def _receive(self, x: Tensor) -> None:
        if self._parts and x is not self._whole:
            raise RuntimeError("the decoder no longer calls its layers as it did when the fast route was probed")
        self._whole = x

    def _start_each(self, start: Callable[[int, Tensor], Tensor]) -> None:
        self._parts = self._parts or [(self._whole[:, begin:end], None) for begin, end in self._spans]
        for index, waiting in enumerate(self._parts):
            part = self._finish(*waiting)
            self._parts[index] = part, start(index, part)

    def _finish(self, residual: Tensor, total: Tensor | None) -> Tensor:
        return residual if total is None else _finish_block(residual, total, self._group_name)

    def _attention_inputs(self, fast: FastLayer, kwargs: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Each part's keywords; None if the attention must see all tokens at once."""
        from transformers.cache_utils import DynamicCache

        cache, mask = cache_in(kwargs), kwargs.get("attention_mask")
        if not _can_cut_attention(fast, cache):
            return None
        past = 0 if cache is None else cache.get_seq_length(fast.attention.layer_idx)
        if (key := (id(mask), past)) not in self._masks:
            self._masks[key] = mask, self._cut_mask(mask, past)  # holding the mask keeps its id its own
        if (masks := self._masks[key][1]) is None:
            return None
        cache, angles = DynamicCache() if cache is None else cache, kwargs["position_embeddings"]
        return [
            {"cache": cache, "attention_mask": mask, "position_embeddings": [angle[:, begin:end] for angle in angles]}
            for (begin, end), mask in zip(self._spans, masks, strict=True)
        ]

    def _cut_mask(self, mask: Tensor | None, past: int) -> list[Tensor | None] | None:
        """Each part's mask, over the keys up to its own; None if a token attends to a later part."""
        length = self._spans[-1][1]
        if mask is None:  # sdpa's own causal mask, which is right only where there are as many keys as queries
            index = torch.arange(length, device=self._whole.device)
            later = [(index[:end] <= index[begin:end, None])[None, None] for begin, end in self._spans[1:]]
            return None if past else [None, *later]
        if mask.dtype != torch.bool or mask.shape[2:] != (length, past + length):
            return None
        if any(mask[:, :, begin:end, past + end :].any() for begin, end in self._spans[:-1]):
            return None
        return [mask[:, :, begin:end, : past + end] for begin, end in self._spans]

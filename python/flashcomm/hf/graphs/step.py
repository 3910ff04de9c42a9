"""One decode step over tensors that stay where they are, which is what a graph can replay."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from flashcomm.hf.graphs import device


class DecodeStep:
    """Takes a token of each sequence, gives the next logits, and moves its own positions and cache on.

    It runs eagerly once, which sets up what is made lazily, and is captured when it is next needed. If that fails it
    goes on eagerly. It holds no reference to the model, so that `del model` frees both.
    """

    def __init__(self, model: Any, positions_shape: torch.Size, batch: int, length: int, cache_keyword: str) -> None:
        self.cache = _static_cache(model.config, length)
        self.obstacle = ""  # why it cannot be captured, once the ranks have found out
        self._cache_keyword = cache_keyword
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self._positions = self._tokens.new_zeros(*positions_shape, 1)
        self._mask = self._tokens.new_ones(batch, length, dtype=torch.bool)
        self._is_warm = False
        self._graph: Any = None
        self._outputs: Any = None

    def start(self, attention_mask: Tensor | None, position_ids: Tensor) -> None:
        """Follows a prefill. The arguments end with the first new token; the causal mask hides the later ones."""
        self._positions.copy_(position_ids[..., -1:])
        self._mask.fill_(True)
        if attention_mask is not None:
            padding = attention_mask[:, : self._mask.shape[1]]
            self._mask[:, : padding.shape[1]].copy_(padding)

    def __call__(self, model: Any, tokens: Tensor, agree: Callable[[str], str]) -> Any:
        """The model's outputs, valid until the next call. `agree` turns this rank's obstacle into that of all."""
        self._tokens.copy_(tokens)
        if self._is_warm and self._graph is None and not self.obstacle:
            self._capture(model, agree)
        if self._graph is None:
            self._is_warm = True
            return self._forward(model)
        self._graph.replay()
        return self._outputs

    def _forward(self, model: Any) -> Any:
        inputs = {"attention_mask": self._mask, "position_ids": self._positions, self._cache_keyword: self.cache}
        outputs = model(input_ids=self._tokens, **inputs, use_cache=True, return_dict=True)
        self._positions += 1
        return outputs

    def _capture(self, model: Any, agree: Callable[[str], str]) -> None:
        failure = ""
        try:
            self._graph, self._outputs = device.capture(partial(self._forward, model), self._tokens.device)
        except RuntimeError as error:
            failure = device.describe_failure(error)
        self.obstacle = agree(failure)
        if self.obstacle:
            self._graph = self._outputs = None

    def copy_cache_to(self, cache: Any) -> None:
        """Fills an empty cache of any kind with what this one holds."""
        for index, layer in enumerate(self.cache.layers):
            if isinstance(layer, StaticLayer):
                length = int(layer.get_seq_length())
                states: tuple[Any, Any] = layer.keys, layer.values
                cache.update(*(each[:, :, :length].clone() for each in states), index)
            else:
                cache.layers[index] = copy.deepcopy(layer)


def _static_cache(config: Any, length: int) -> Any:
    """A sliding layer counts its tokens in Python, so it gets a full layer, and the mask alone makes its window."""
    cache = StaticCache(config=config.get_text_config(decoder=True), max_cache_len=length)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, StaticSlidingWindowLayer):
            cache.layers[index] = StaticLayer(max_cache_len=length)
    return cache

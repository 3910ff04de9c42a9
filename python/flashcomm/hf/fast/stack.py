"""Several decoder layers in one native call.

Between two matmuls the processor's caches are cold, and Python then costs a small layer nearly as much as its matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.fast.layer import FastLayer, any_real, cache_in, fc1_of, group_of, operands_of
from flashcomm.hf.forward_pass import RanAhead

_decoder_layers = torch.ops.flashcomm._decoder_layers.default


def shape_of(fast: FastLayer | None) -> Any:
    """What the layers of a stack have in common; None for a layer that cannot be in one."""
    if fast is None or fast.attention is None or not fast.has_mlp:
        return None
    return fast.layout, fast.served, fast.offset, [each.shard_sizes for each in _projections(fast)]


class Stack:
    """Consecutive layers of one shape and one mask. The first runs the others, whose own calls then do nothing."""

    def __init__(self, first: FastLayer, followers: Sequence[Any]) -> None:
        self._first, self._followers = first, followers

    def __call__(self, x: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
        """The output of as many layers as can run together in this call; None if they must run one by one."""
        first, state = self._first, self._first.state
        if not state.may_run_ahead or len(ready := self._ready(x, kwargs)) < 2:
            return None
        tensors, settings = [], []
        for fast, stored in ready:  # in the order of LayerTensor and LayerSetting in layer_ops.cpp
            (qkv, o, gate_up, down), (q_norm, k_norm, head_eps) = _projections(fast), fast.head_norms()
            norm, eps, _ = fast.norm(fast.children["input_layernorm"])
            mlp_norm, mlp_eps, _ = fast.norm(fast.children["post_attention_layernorm"])
            tensors += [stored.keys, stored.values, q_norm, k_norm, norm, *operands_of(qkv)[:3], *operands_of(o)[:3]]
            tensors += [mlp_norm, *operands_of(gate_up)[:3], *operands_of(down)[:3]]
            settings += [head_eps, eps, fast.attention.scaling, mlp_eps]
        sizes = [size for projection in _projections(first) for size in projection.shard_sizes]
        batch = len(x) if state.ctx is None else state.ctx.shape[0]
        inputs = *kwargs["position_embeddings"], kwargs.get("attention_mask"), batch
        shared = first.offset, first.layout, first.served, sizes, *group_of(o), fc1_of(state)

        if not (results := _decoder_layers(x, *inputs, tensors, settings, *shared)):
            return None
        x, *cached = results
        for (_, stored), keys, values in zip(ready, cached[::2], cached[1::2], strict=True):
            stored.keys, stored.values = keys, values
        state.ran_ahead = RanAhead([fast for fast, _ in reversed(ready[1:])], x, kwargs)
        return x

    def _ready(self, x: Tensor, kwargs: dict[str, Any]) -> list[tuple[FastLayer, Any]]:
        """The layers up to the first that has a hook or must step aside, each with its layer of a plain cache."""
        cache, ready = cache_in(kwargs), []
        for layer in [None, *self._followers]:
            fast = self._first if layer is None else layer._fast
            if layer is not None and ("forward" in layer.__dict__ or not fast.takes(x, kwargs)):
                break
            (pre_hooks, hooks), stored = fast.own_hooks, fast.plain_cache_layer(cache, x.dtype)
            if stored is None or pre_hooks or (hooks and any_real(hooks)):
                break
            ready.append((fast, stored))
        return ready


def _projections(fast: FastLayer) -> tuple[Any, ...]:
    attention, mlp = fast.attention._modules, fast.children["mlp"]._modules
    return attention["qkv_proj"], attention["o_proj"], mlp["gate_up_proj"], mlp["down_proj"]

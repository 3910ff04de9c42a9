"""A pre-norm decoder layer over merged weights and fused ops."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm._native import _C
from flashcomm.hf.biased_norm import BiasedNorm
from flashcomm.hf.forward_pass import ForwardPass, Normed
from flashcomm.hf.mixins import PicklableClass
from flashcomm.hf.projections import BlockColumn, BlockRow
from flashcomm.quantization import W8A8Static

_attention_inputs = torch.ops.flashcomm._attention_inputs.default
_attention_output = torch.ops.flashcomm._attention_output.default
_rms_norm = torch.ops.flashcomm._rms_norm.default
_add_norm = torch.ops.flashcomm._add_norm.default
_gated_mlp = torch.ops.flashcomm._gated_mlp.default

_LARGE_BYTES = 8 << 20  # of hidden states

# The keywords of a layer that the fast route heeds, or that it knows do not change the result.
_KNOWN_KEYWORDS = {
    *("attention_mask", "position_embeddings", "position_ids", "cache_position", "cache", "past_key_values"),
    *("use_cache", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


class FastLayer:
    """Computes a layer in place of its forward. It reads the weights and settings anew at every call.

    sdpa attention and a SiLU-gated MLP run natively, with their norms. Any other block is called as it is.
    """

    def __init__(self, layer: Any, state: ForwardPass, plain_caches: tuple[Any, Any], is_sdpa: bool) -> None:
        self.index = 0  # among the decoder's layers
        self.state, self.children, self._plain_caches = state, layer._modules, plain_caches
        self.own_hooks = layer._forward_pre_hooks, layer._forward_hooks
        # The two kinds of RMSNorm: one scales by its weight, and the other by one more than that.
        is_plain = hasattr(layer.input_layernorm, "variance_epsilon")
        self._eps, self.offset = ("variance_epsilon", 0.0) if is_plain else ("eps", 1.0)
        self.attention: Any = getattr(layer, "self_attn", None) if is_sdpa else None
        self.has_mlp = isinstance(getattr(layer.mlp, "gate_up_proj", None), BlockColumn)
        if self.attention is not None:
            self._describe_heads(self.attention)
        elif hasattr(layer, "linear_attn"):
            arguments = inspect.signature(layer.linear_attn.forward).parameters
            self._cache_keyword = "cache" if "cache" in arguments else "cache_params"
        native = ["input_layernorm", "post_attention_layernorm"]
        native += ["self_attn"] * (self.attention is not None) + ["mlp"] * self.has_mlp
        # The modules whose forward does not run, and where each hangs.
        self._replaced = [link for name in native for link in _links(layer, name)]
        self._norms: list[Any] = [module._parameters for _, name, module, _ in self._replaced if name.endswith("norm")]
        self._beyond_cpu = next(filter(None, (_beyond_cpu(name, module) for _, name, module, _ in self._replaced)), "")
        self._biased_heads = any(
            name in ("q_norm", "k_norm") and isinstance(module, BiasedNorm) for _, name, module, _ in self._replaced
        )

    def _describe_heads(self, attention: Any) -> None:
        width, heads, group = attention.head_dim, attention._heads, attention.num_key_value_groups
        count, kv_heads = heads.counts[self.state.tp.rank], len(attention.k_proj.weight) // width
        self.layout = [count, kv_heads, width, int(len(attention.q_proj.weight) > count * width)]
        real = range(heads.first, heads.first + count)
        self.served = [sum(head // group == kv_head for head in real) for kv_head in range(kv_heads)]

    def obstacle(self) -> str:
        """Why the layer must take the general route for now; or nothing."""
        for siblings, name, module, kind in self._replaced:
            attributes = module.__dict__
            if siblings.get(name) is not module or type(module) is not kind.value or "forward" in attributes:
                return f"its {name} has been replaced or patched"
            if attributes["_forward_pre_hooks"] or ((hooks := attributes["_forward_hooks"]) and any_real(hooks)):
                return f"its {name} has a hook"
        return self._beyond_cpu if self._beyond_cpu and (self._biased_heads or self._norms[0]["weight"].is_cpu) else ""

    def __call__(self, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if not x.is_cpu:
            return self._run_with_fused_norms(x, kwargs)
        return self.second_block(self.first_block(x, kwargs))

    def first_block(self, x: Tensor, kwargs: dict[str, Any], deferred: bool = False) -> Tensor:
        """`x` plus the attention's result, or the recurrent block's. If `deferred`, only its sum, still on its way."""
        normed, norm = None if x.is_cpu else self._norm_input(x, None), self.norm(self.children["input_layernorm"])
        if self.attention is None:
            return x + self._call_mixer(_rms_norm(x, *norm) if normed is None else normed.values, kwargs)
        return self._attend(x, norm, kwargs, normed, deferred, adds=True)

    def second_block(self, x: Tensor, deferred: bool = False) -> Tensor:
        """The same for the MLP or the experts."""
        norm, mlp = self.children["post_attention_layernorm"], self.children["mlp"]
        normed = None if x.is_cpu else self._norm_for_mlp(x, None)
        if not self.has_mlp:
            release_scratch_if_large(x)  # the attention's, which does not fit what the experts need
            return x + mlp(_rms_norm(x, *self.norm(norm)) if normed is None else normed.values)
        return self._gated_mlp(x, normed, deferred, adds=True)

    def _run_with_fused_norms(self, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """One kernel adds each block's sum, and norms and quantises the result for the next, even in the next layer."""
        state, children = self.state, self.children
        ahead, state.normed_ahead = state.normed_ahead, None
        normed = ahead[1] if ahead and ahead[0] is self and ahead[1].x is x else self._norm_input(x, None)
        if self.attention is not None:
            total = self._attend(x, self.norm(children["input_layernorm"]), kwargs, normed, deferred=False, adds=False)
        else:
            total = self._call_mixer(normed.values, kwargs)
        x = (normed := self._norm_for_mlp(x, total)).x
        total = (
            self._gated_mlp(x, normed, deferred=False, adds=False) if self.has_mlp else children["mlp"](normed.values)
        )

        if (follower := self._follower(x, kwargs)) is None:
            return x + total.view_as(x)
        state.normed_ahead = follower, (normed := follower._norm_input(x, total))
        return normed.x

    def _norm_input(self, x: Tensor, total: Tensor | None) -> Normed:
        qkv = None if self.attention is None else self.attention._modules["qkv_proj"]
        return self._add_norm(x, total, self.children["input_layernorm"], qkv)

    def _norm_for_mlp(self, x: Tensor, total: Tensor | None) -> Normed:
        gate_up = self.children["mlp"]._modules["gate_up_proj"] if self.has_mlp else None
        return self._add_norm(x, total, self.children["post_attention_layernorm"], gate_up)

    def _add_norm(self, x: Tensor, total: Tensor | None, norm: Any, reader: BlockColumn | None) -> Normed:
        """`x + total`, and its norm as the projection `reader` takes it."""
        bias = norm.added_bias if isinstance(norm, BiasedNorm) else None
        if reader is None or reader.weight.is_floating_point():
            return Normed(*_add_norm(x, total, *self.norm(norm), bias, False))
        return Normed(*_add_norm(x, total, *self.norm(norm), bias, True, *_input_range(reader)))

    def _follower(self, x: Tensor, kwargs: dict[str, Any]) -> "FastLayer | None":
        """The next layer, if it is on the fast route and nothing may change this one's output on its way there."""
        layers, index = self.state.layers, self.index
        if not self.state.may_run_ahead or index + 1 >= len(layers) or any_real(self.own_hooks[1]):
            return None
        if any("forward" in layer.__dict__ for layer in layers[index : index + 2]):
            return None
        fast: FastLayer | None = layers[index + 1]._fast
        return fast if fast is not None and not fast.own_hooks[0] and fast.takes(x, kwargs) else None

    def _call_mixer(self, normed: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """The first block's own forward."""
        if "self_attn" in self.children:
            return self.children["self_attn"](hidden_states=normed, **kwargs)[0]
        inputs = {self._cache_keyword: cache_in(kwargs), "attention_mask": kwargs.get("attention_mask")}
        return self.children["linear_attn"](hidden_states=normed, **inputs)

    def _gated_mlp(self, x: Tensor, normed: Normed | None, deferred: bool, adds: bool) -> Tensor:
        modules, norm = self.children["mlp"]._modules, self.norm(self.children["post_attention_layernorm"])
        gate_up, down = modules["gate_up_proj"], modules["down_proj"]
        operands = *norm, *operands_of(gate_up), *operands_of(down), *group_of(down), fc1_of(self.state)
        given = () if normed is None else (*normed[1:], *_input_range(down))
        return _gated_mlp(x, *operands, deferred, adds, *given)

    def head_norms(self) -> tuple[Tensor | None, Tensor | None, float]:
        modules = self.attention._modules
        if "q_norm" not in modules:
            return None, None, 0.0
        weight, eps, _ = self.norm(modules["q_norm"])
        return weight, modules["k_norm"]._parameters["weight"], eps

    def takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether a call may take the fast route."""
        if self.obstacle() or any(kwargs[key] is not None for key in kwargs.keys() - _KNOWN_KEYWORDS):
            return False
        dtype = x.dtype
        if x.requires_grad or not x.numel() or any(norm["weight"].dtype is not dtype for norm in self._norms):
            return False
        if (attention := self.attention) is None:
            return True
        mask, drops = kwargs.get("attention_mask"), attention.training and attention.attention_dropout
        return attention.is_causal and not drops and (mask is None or (mask.dim() == 4 and mask.shape[1] == 1))

    def norm(self, norm: Any) -> tuple[Tensor, float, float]:
        return norm._parameters["weight"], norm.__dict__[self._eps], self.offset

    def _attend(
        self,
        x: Tensor,
        norm: tuple[Any, ...],
        kwargs: dict[str, Any],
        normed: Normed | None,
        deferred: bool,
        adds: bool,
    ) -> Tensor:
        """The block's sum, to which it `adds` `x`. A caller that has taken the norm itself gives `normed`."""
        attention, ctx, cache = self.attention, self.state.ctx, cache_in(kwargs)
        modules, index = attention._modules, attention.layer_idx
        stored = self.plain_cache_layer(cache, x.dtype)
        past = (None, None) if stored is None else (stored.keys, stored.values)
        batch, o_proj = x.shape[0] if ctx is None else ctx.shape[0], modules["o_proj"]
        comm = *group_of(o_proj), fc1_of(self.state)

        inputs = *kwargs["position_embeddings"], *past, batch, self.layout, *self.head_norms(), *norm
        qkv, given = operands_of(modules["qkv_proj"]), () if normed is None else normed[1:]
        query, keys, values, projected = _attention_inputs(x, *inputs, *qkv, *comm, *given)
        if stored is not None:
            stored.keys, stored.values = keys, values
        elif cache is not None:
            keys, values = cache.update(keys, values, index)
        gated, mask = projected if self.layout[3] else None, kwargs.get("attention_mask")
        inputs = query, keys, values, gated, mask, attention.scaling, self.served
        return _attention_output(x, *inputs, *operands_of(o_proj), *comm, deferred, adds, *_input_range(o_proj))

    def only_appends_to(self, cache: Any) -> bool:
        """Whether all that the cache's `update` does for this layer is append."""
        (cache_class, layer_class), index = self._plain_caches, self.attention.layer_idx
        if type(cache) is not cache_class or cache.offloading or "update" in vars(cache):
            return False
        if index >= len(cache.layers):
            return cache.layer_class_to_replicate is layer_class
        return type(cache.layers[index]) is layer_class and "update" not in vars(cache.layers[index])

    def plain_cache_layer(self, cache: Any, dtype: torch.dtype) -> Any:
        """The cache's layer if we can append to it ourselves, which on the CPU takes no copy."""
        index = self.attention.layer_idx
        if (
            not self.only_appends_to(cache)
            or index >= len(cache.layers)
            or not (layer := cache.layers[index]).is_initialized
        ):
            return None
        keys = layer.keys
        return layer if keys.is_cpu and keys.dim() == 4 and keys.dtype is layer.values.dtype is dtype else None


def release_scratch_if_large(x: Tensor) -> None:
    if x.nbytes >= _LARGE_BYTES and x.is_cpu:
        _C.release_scratch()


def cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


def fc1_of(state: ForwardPass) -> tuple[int, ...]:
    return () if state.ctx is None else (state.ctx.num_tokens, state.ctx.align)


def operands_of(layer: BlockColumn | BlockRow) -> tuple[Any, ...]:
    parameters, buffers = layer._parameters, layer._buffers
    if "deq_scale" in buffers:  # static W8A8, whose bias is a float32 buffer
        bias: Any = buffers["bias"]
        return parameters["weight"], bias.to(layer._like.dtype), buffers["deq_scale"], layer.shard_sizes
    return parameters["weight"], parameters.get("bias"), buffers["weight_scale"], layer.shard_sizes


def _input_range(layer: BlockColumn | BlockRow) -> tuple[Any, ...]:
    buffers = layer._buffers
    return (buffers["input_scale"], buffers["input_offset"]) if "input_scale" in buffers else ()


def group_of(layer: BlockRow) -> tuple[str, str, str, str]:
    config = layer._config
    return layer._tp.name, config.fusion, config.comm_mode, "exact" if layer._scheme.needs_exact_wire else config.wire


def _links(parent: nn.Module, name: str) -> list[tuple[dict[str, Any], str, nn.Module, PicklableClass]]:
    module = parent._modules[name]
    if module is None:
        return []
    inner = [link for child in module._modules for link in _links(module, child)]
    return [(parent._modules, name, module, PicklableClass(type(module))), *inner]


def _beyond_cpu(name: str, module: nn.Module) -> str:
    """What a quantised checkpoint has put into a module, if the CPU's native ops do not compute it."""
    if isinstance(module, BiasedNorm):
        return f"its {name} has a bias"
    return f"its {name} is static W8A8" if isinstance(getattr(module, "_scheme", None), W8A8Static) else ""


def any_real(hooks: dict[int, Any]) -> bool:
    """transformers leaves hooks behind that record hidden states if asked, and attention weights, which sdpa lacks."""
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks.values())

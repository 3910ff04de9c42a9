"""A pre-norm decoder layer over merged weights and fused ops."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.models.forward_pass import ForwardPass, RanAhead
from flashcomm.models.projections import BlockColumn, BlockRow

_attention_inputs = torch.ops.flashcomm._attention_inputs.default
_attention_output = torch.ops.flashcomm._attention_output.default
_decoder_layers = torch.ops.flashcomm._decoder_layers.default
_rms_norm = torch.ops.flashcomm._rms_norm.default
_gated_mlp = torch.ops.flashcomm._gated_mlp.default

# The keywords of a layer that the fast route heeds, or that it knows do not change the result.
_KNOWN_KEYWORDS = {
    *("attention_mask", "position_embeddings", "position_ids", "cache_position", "cache", "past_key_values"),
    *("use_cache", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


class FastLayer:
    """Computes a layer in place of its forward. It reads the weights and settings anew at every call.

    Attention and a SiLU-gated MLP run natively, with their norms. Any other block is called as it is.
    """

    def __init__(self, layer: Any, state: ForwardPass, plain_caches: tuple[Any, Any]) -> None:
        self._pass, self._children, self._plain_caches = state, layer._modules, plain_caches
        self._own_hooks = layer._forward_pre_hooks, layer._forward_hooks
        self.followers: list[
            tuple[nn.Module, FastLayer]
        ] = []  # the next layers, as long as they are of this one's shape
        norm = layer.input_layernorm
        # The two kinds of RMSNorm: one scales by its weight, and the other by one more than that.
        self._eps, self._offset = ("variance_epsilon", 0.0) if hasattr(norm, "variance_epsilon") else ("eps", 1.0)
        self._attention: Any = getattr(layer, "self_attn", None)
        self._has_mlp = isinstance(getattr(layer.mlp, "gate_up_proj", None), BlockColumn)
        if self._attention is None:
            arguments = inspect.signature(layer.linear_attn.forward).parameters
            self._cache_keyword = "cache" if "cache" in arguments else "cache_params"
        else:
            self._describe_heads(self._attention)
        native = ["input_layernorm", "post_attention_layernorm"]
        native += ["self_attn"] * (self._attention is not None) + ["mlp"] * self._has_mlp
        # The modules whose forward does not run, and where each hangs.
        self.replaced = [link for name in native for link in _links(layer, name)]
        self._norms: list[Any] = [module._parameters for _, name, module, _ in self.replaced if name.endswith("norm")]

    def _describe_heads(self, attention: Any) -> None:
        width, heads, group = attention.head_dim, attention._heads, attention.num_key_value_groups
        count, kv_heads = heads.counts[self._pass.tp.rank], len(attention.k_proj.weight) // width
        self._layout = [count, kv_heads, width, int(len(attention.q_proj.weight) > count * width)]
        real = range(heads.first, heads.first + count)
        self._served = [sum(head // group == kv_head for head in real) for kv_head in range(kv_heads)]

    def shape(self) -> Any:
        """What layers have in common if one call can run them all; None if it could run no other with this one."""
        if self._attention is None or not self._has_mlp:
            return None
        return self._layout, self._served, self._offset, [each.shard_sizes for each in self._projections()]

    def _projections(self) -> tuple[Any, ...]:
        attention, mlp = self._attention._modules, self._children["mlp"]._modules
        return attention["qkv_proj"], attention["o_proj"], mlp["gate_up_proj"], mlp["down_proj"]

    def obstacle(self) -> str:
        """Why the layer must take the general route for now; or nothing."""
        for siblings, name, module, kind in self.replaced:
            attributes = module.__dict__
            if siblings.get(name) is not module or type(module) is not kind or "forward" in attributes:
                return f"its {name} has been replaced or patched"
            if attributes["_forward_pre_hooks"] or ((hooks := attributes["_forward_hooks"]) and _any_real(hooks)):
                return f"its {name} has a hook"
        return ""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The layer's output, or None if this call must take the general route."""
        if len(args) != 1 or self.obstacle() or not self._takes(x := args[0], kwargs):
            return None
        ctx, children = self._pass.ctx, self._children
        fc1 = () if ctx is None else (ctx.num_tokens, ctx.align)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if len(run := self._run_of_layers(x, cache, kwargs)) > 1:
            return self._run_together(run, x, kwargs, fc1)
        norm = self._norm(children["input_layernorm"])
        if self._attention is None:
            inputs = {self._cache_keyword: cache, "attention_mask": kwargs.get("attention_mask")}
            x = x + children["linear_attn"](hidden_states=_rms_norm(x, *norm), **inputs)
        else:
            x = self._attend(x, norm, cache, kwargs, fc1)
        norm, mlp = self._norm(children["post_attention_layernorm"]), children["mlp"]
        if not self._has_mlp:
            return x + mlp(_rms_norm(x, *norm))
        gate_up, down = mlp._modules["gate_up_proj"], mlp._modules["down_proj"]
        return _gated_mlp(x, *norm, *_linear(gate_up), *_linear(down), *_group(down), fc1)

    def _run_of_layers(self, x: Tensor, cache: Any, kwargs: dict[str, Any]) -> list[tuple["FastLayer", Any]]:
        """This layer and those that can run in one call with it, each with its cache layer.

        Between two matmuls the processor's caches are cold, and Python then costs nearly as much as a small layer.
        """
        run, comm = [], _group(self._attention._modules["o_proj"]) if self.followers else None
        for module, fast in [(None, self), *self.followers] if self.followers and self._pass.may_run_ahead else ():
            stored = fast._plain_cache_layer(cache, fast._attention.layer_idx)
            pre_hooks, hooks = fast._own_hooks
            if stored is None or pre_hooks or (hooks and _any_real(hooks)):
                break
            if module is not None and ("forward" in module.__dict__ or fast.obstacle() or not fast._takes(x, kwargs)):
                break
            if any(_group(row) != comm for row in fast._projections()[1::2]):
                break
            run.append((fast, stored))
        return run

    def _run_together(self, run: list[tuple["FastLayer", Any]], x: Tensor, kwargs: dict[str, Any], fc1: Any) -> Tensor:
        tensors, settings, ctx = [], [], self._pass.ctx
        for fast, stored in run:  # in the order of LayerTensor and LayerSetting in layer_ops.cpp
            (qkv, o, gate_up, down), (q_norm, k_norm, head_eps) = fast._projections(), fast._head_norms()
            norm, eps, _ = fast._norm(fast._children["input_layernorm"])
            mlp_norm, mlp_eps, _ = fast._norm(fast._children["post_attention_layernorm"])
            tensors += [stored.keys, stored.values, q_norm, k_norm, norm, *_linear(qkv)[:3], *_linear(o)[:3]]
            tensors += [mlp_norm, *_linear(gate_up)[:3], *_linear(down)[:3]]
            settings += [head_eps, eps, fast._attention.scaling, mlp_eps]
        sizes = [size for projection in self._projections() for size in projection.shard_sizes]
        inputs = *kwargs["position_embeddings"], kwargs.get("attention_mask"), len(x) if ctx is None else ctx.shape[0]
        shared = self._offset, self._layout, self._served, sizes, *_group(o), fc1
        x, *cached = _decoder_layers(x, *inputs, tensors, settings, *shared)
        for (_, stored), keys, values in zip(run, cached[::2], cached[1::2], strict=True):
            stored.keys, stored.values = keys, values
        self._pass.ran_ahead = RanAhead([fast for fast, _ in run[:0:-1]], x, kwargs)
        return x

    def _head_norms(self) -> tuple[Tensor | None, Tensor | None, float]:
        modules = self._attention._modules
        if "q_norm" not in modules:
            return None, None, 0.0
        weight, eps, _ = self._norm(modules["q_norm"])
        return weight, modules["k_norm"]._parameters["weight"], eps

    def _takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        if any(kwargs[key] is not None for key in kwargs.keys() - _KNOWN_KEYWORDS):
            return False
        dtype = x.dtype
        if x.requires_grad or not x.numel() or any(norm["weight"].dtype is not dtype for norm in self._norms):
            return False
        if (attention := self._attention) is None:
            return True
        mask, drops = kwargs.get("attention_mask"), attention.training and attention.attention_dropout
        return attention.is_causal and not drops and (mask is None or (mask.dim() == 4 and mask.shape[1] == 1))

    def _norm(self, norm: Any) -> tuple[Tensor, float, float]:
        return norm._parameters["weight"], norm.__dict__[self._eps], self._offset

    def _attend(self, x: Tensor, norm: tuple[Any, ...], cache: Any, kwargs: dict[str, Any], fc1: Any) -> Tensor:
        attention, ctx = self._attention, self._pass.ctx
        modules, index = attention._modules, attention.layer_idx
        stored = self._plain_cache_layer(cache, index)
        past = (None, None) if stored is None else (stored.keys, stored.values)
        batch, o_proj = x.shape[0] if ctx is None else ctx.shape[0], modules["o_proj"]
        comm = *_group(o_proj), fc1

        inputs = *kwargs["position_embeddings"], *past, batch, self._layout, *self._head_norms(), *norm
        query, keys, values, projected = _attention_inputs(x, *inputs, *_linear(modules["qkv_proj"]), *comm)
        if stored is not None:
            stored.keys, stored.values = keys, values
        elif cache is not None:
            keys, values = cache.update(keys, values, index)
        gated, mask = projected if self._layout[3] else None, kwargs.get("attention_mask")
        return _attention_output(
            x, query, keys, values, gated, mask, attention.scaling, self._served, *_linear(o_proj), *comm
        )

    def _plain_cache_layer(self, cache: Any, index: int) -> Any:
        """The cache's layer if all that its `update` would do is append, which we do without a copy."""
        cache_class, layer_class = self._plain_caches
        if type(cache) is not cache_class or cache.offloading or index >= len(cache.layers) or "update" in vars(cache):
            return None
        layer = cache.layers[index]
        return layer if type(layer) is layer_class and layer.is_initialized and layer.keys.dim() == 4 else None


def _linear(layer: BlockColumn | BlockRow) -> tuple[Any, ...]:
    parameters = layer._parameters
    return parameters["weight"], parameters.get("bias"), layer._buffers["weight_scale"], layer.shard_sizes


def _group(layer: BlockRow) -> tuple[str, str]:
    return layer._tp.name, layer._config.fusion


def _links(parent: nn.Module, name: str) -> list[tuple[dict[str, Any], str, nn.Module, type]]:
    module = parent._modules[name]
    if module is None:
        return []
    inner = [link for child in module._modules for link in _links(module, child)]
    return [(parent._modules, name, module, type(module)), *inner]


def _any_real(hooks: dict[int, Any]) -> bool:
    """transformers leaves hooks behind that record hidden states if asked, and attention weights, which sdpa lacks."""
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks.values())

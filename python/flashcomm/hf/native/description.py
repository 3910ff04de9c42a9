"""A sharded decoder layer as the data of csrc/decoder/description.h, which says what each field means.

A block that the decoder cannot compute is described as None, and is then called as it is. Nothing here is trusted until
the probe has compared the result with transformers' own.
"""

from typing import Any, NamedTuple

from torch import Tensor

from flashcomm.hf.biased_norm import BiasedNorm
from flashcomm.hf.projections import BlockColumn, BlockRow
from flashcomm.layers.moe import ParallelMoE

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "PytorchGELUTanh": "gelu_tanh"}
_DELTA_PARTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float
    bias: Tensor | None


class Linear(NamedTuple):
    weight: Tensor
    in_features: int
    bias: Tensor | None
    scale: Tensor | None
    input_scale: Tensor | None
    input_offset: Tensor | None
    shard_sizes: list[int]
    fusion: str
    comm_mode: str
    wire: str


class Attention(NamedTuple):
    into: Linear
    out: Linear
    width: int
    first_query: int
    served: list[int]
    gated: bool
    query_norm: Norm | None
    key_norm: Norm | None
    scale: float
    soft_cap: float


class GatedDelta(NamedTuple):
    into: Linear
    out: Linear
    conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    key_heads: int
    key_width: int


class GatedMlp(NamedTuple):
    into: Linear
    out: Linear
    activation: str


class Experts(NamedTuple):
    gate_up: Tensor
    gate_up_scale: Tensor | None
    down: Tensor
    down_scale: Tensor | None
    first: int


class Mixture(NamedTuple):
    router: Tensor
    top_k: int
    normalizes: bool
    experts: Experts
    shared: Experts | None
    shared_gate: Tensor | None
    wire: str


class Block(NamedTuple):
    before: Norm
    body: Attention | GatedDelta | GatedMlp | Mixture | None
    after: Norm | None
    multiplier: float


class Layer(NamedTuple):
    mixer: Block
    feed_forward: Block


class Unfit(Exception):
    """The decoder cannot compute a module."""


def describe(layer: Any, implementation: str, knows_delta: bool) -> Layer:
    """Raises Unfit if even the layer's norms are not for the decoder."""
    describer = _Describer(layer.input_layernorm.weight, implementation)
    if hasattr(layer, "self_attn"):
        mixer = _or_none(describer.attention, layer.self_attn)
    else:
        mixer = _or_none(describer.gated_delta, layer.linear_attn) if knows_delta else None
    second = _or_none(describer.mixture if isinstance(layer.mlp, ParallelMoE) else describer.gated_mlp, layer.mlp)

    names: list[Any] = ["input_layernorm", None, "post_attention_layernorm", None]
    if hasattr(layer, "pre_feedforward_layernorm"):  # Gemma norms each block's result too
        names[1:] = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    norms = [name and describer.norm(getattr(layer, name)) for name in names]
    multiplier = getattr(layer, "residual_multiplier", 1.0)
    return Layer(Block(norms[0], mixer, norms[1], multiplier), Block(norms[2], second, norms[3], multiplier))


def describe_last_norm(norm: Any) -> Norm | None:
    return _or_none(_Describer(norm.weight, "").unbiased_norm, norm)


def _or_none(describer: Any, block: Any) -> Any:
    try:
        return describer(block)
    except Unfit:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise Unfit


class _Describer:
    def __init__(self, like: Tensor, implementation: str) -> None:
        self._like, self._is_eager = like, implementation == "eager"

    def _plain(self, tensor: Tensor) -> Tensor:
        """A tensor that the kernels read as it lies."""
        _require(tensor.dtype is self._like.dtype and tensor.device == self._like.device and tensor.is_contiguous())
        return tensor

    def norm(self, norm: Any) -> Norm:
        """There are two kinds: one scales by its weight, and the other by one more than that."""
        eps, offset = (norm.variance_epsilon, 0.0) if hasattr(norm, "variance_epsilon") else (norm.eps, 1.0)
        return Norm(self._plain(norm.weight), eps, offset, norm.added_bias if isinstance(norm, BiasedNorm) else None)

    def unbiased_norm(self, norm: Any) -> Norm:
        _require(not isinstance(norm, BiasedNorm))
        return self.norm(norm)

    def _linear(self, layer: Any, kind: type) -> Linear:
        _require(isinstance(layer, kind))
        _require(layer._scheme.has_fused_ops)
        static = getattr(layer, "input_scale", None), getattr(layer, "input_offset", None)
        _require(static[0] is None or not self._like.is_cpu)  # which sums those in float32
        scale = getattr(layer, "deq_scale", layer.weight_scale)
        weight, config = layer.weight if layer._scheme.weight_dtype else self._plain(layer.weight), layer._config
        wire = "exact" if layer._scheme.needs_exact_wire else config.wire
        options = layer.shard_sizes, config.fusion, config.comm_mode, wire
        return Linear(weight, layer.in_features, layer.bias, scale, *static, *options)

    def _projections(self, block: Any, into: str, out: str) -> tuple[Linear, Linear]:
        return self._linear(getattr(block, into, None), BlockColumn), self._linear(getattr(block, out), BlockRow)

    def attention(self, block: Any) -> Attention:
        _require(block.is_causal and (self._like.is_cpu or not self._is_eager))
        into, out = self._projections(block, "qkv_proj", "o_proj")
        width, group, first = block.head_dim, block.num_key_value_groups, block._heads.first
        heads = out.in_features // width
        if hasattr(block, "q_proj"):  # merged, and so without a neighbour's heads
            skipped, kv_heads, gated = 0, len(block.k_proj.weight) // width, len(block.q_proj.weight) > heads * width
        else:
            skipped, kv_heads, gated = first, block.num_key_value_heads, False
        served = [sum(head // group == kv_head for head in range(first, first + heads)) for kv_head in range(kv_heads)]
        _require(sum(served) == heads and len(into.weight) >= (skipped + heads + 2 * kv_heads) * width)
        norms = [
            self.unbiased_norm(getattr(block, name)) if hasattr(block, name) else None for name in ("q_norm", "k_norm")
        ]
        # Of the two implementations, only `eager` caps its scores, and Gemma 3 does not ask it to.
        caps = self._is_eager and norms[0] is None
        soft_cap = (getattr(block, "attn_logit_softcapping", None) if caps else None) or 0.0
        return Attention(into, out, width, skipped, served, gated, norms[0], norms[1], block.scaling, soft_cap)

    def gated_delta(self, block: Any) -> GatedDelta:
        _require(self._like.is_cpu and all(hasattr(block, name) for name in _DELTA_PARTS))
        _require(block.activation == getattr(block.norm, "activation", "silu") == "silu" and block.conv1d.bias is None)
        into, out = self._projections(block, "in_proj", "out_proj")
        _require(into.bias is None)  # padding could not be zeroed after the projection
        conv, a_log, dt_bias = map(self._plain, (block.conv1d.weight, block.A_log, block.dt_bias))
        return GatedDelta(
            into, out, conv, a_log, dt_bias, self.unbiased_norm(block.norm), block.num_k_heads, block.head_k_dim
        )

    def gated_mlp(self, block: Any) -> GatedMlp:
        activation = type(getattr(block, "act_fn", None) or getattr(block, "activation_fn", None)).__name__
        _require(activation in _ACTIVATIONS)
        return GatedMlp(*self._projections(block, "gate_up_proj", "down_proj"), _ACTIVATIONS[activation])

    def mixture(self, block: Any) -> Mixture:
        router, shared, shared_gate = block.gate, block.shared_expert, block.shared_expert_gate
        _require(self._like.is_cpu and 0 < router.top_k <= len(router.weight) == block.experts.total)
        _require((shared is None) == (shared_gate is None) and getattr(shared_gate, "bias", None) is None)
        return Mixture(
            self._plain(router.weight),
            router.top_k,
            getattr(router, "norm_topk_prob", True),
            self._experts(block.experts),
            shared and self._experts(shared),
            shared_gate and self._plain(shared_gate.weight),
            block._config.wire,
        )

    def _experts(self, own: Any) -> Experts:
        _require(own._scheme.weight_dtype or own.gate_up_proj.dtype is own.down_proj.dtype is self._like.dtype)
        return Experts(own.gate_up_proj, own.gate_up_scale, own.down_proj, own.down_scale, own.first)

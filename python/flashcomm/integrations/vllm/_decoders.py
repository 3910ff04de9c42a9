"""The decoders in which each block's row-parallel layer is followed by an addition to the residual and an RMS norm."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.models.utils import PPMissingLayer

# Class names, less "Model" or "DecoderLayer". From 0.35 on, vLLM runs Llama and Qwen2 on transformers' classes.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Qwen3_5")
_DECODERS = {f"{family}Model" for family in (*_FAMILIES, "Qwen3LLM", "Qwen3MoeLLM")}
_LAYERS = {f"{family}DecoderLayer" for family in (*_FAMILIES, "Qwen3VL", "Qwen3VLMoe")}
_PACKAGES = ("vllm.model_executor.models.", "transformers.models.")


class UnknownShape(Exception):
    """Says why a model's sums cannot wait for its norms."""


class Block(NamedTuple):
    """Attention or an MLP. LoRA replaces its linear layers after this is made, so it holds their names."""

    norm: nn.Module  # of its input
    module: nn.Module
    column: str | None  # the one linear layer that reads its input
    row: str | None  # None for a mixture of experts, which sums its own output


class Decoder(NamedTuple):
    """The part of a decoder that is on this pipeline stage."""

    layers: list[nn.Module]
    blocks: list[Block]
    final_norm: nn.Module | None

    @property
    def is_from_transformers(self) -> bool:
        return type(self.layers[0]).__module__.startswith("transformers.")

    @property
    def norms(self) -> list[nn.Module]:
        return [block.norm for block in self.blocks] + ([] if self.final_norm is None else [self.final_norm])

    @property
    def rows(self) -> list[Any]:
        return [getattr(block.module, block.row) for block in self.blocks if block.row]

    def watched_layers(self) -> Iterator[nn.Module]:
        """Those whose output something other than the next norm is given."""
        for layer, after in zip(self.layers, [*self.layers[1:], self.final_norm], strict=True):
            if after is None or layer._forward_hooks or after._forward_pre_hooks:
                yield layer


def find_decoder(model: nn.Module) -> Decoder:
    found = [module for module in model.modules() if _is_named(module, _DECODERS)]
    if len(found) != 1:
        raise UnknownShape(f"{type(model).__name__} is not a known model")
    layers = [layer for layer in _child(found[0], "layers").children() if not isinstance(layer, PPMissingLayer)]
    if not layers:
        raise UnknownShape("this pipeline stage has no layer")
    norm = _child(found[0], "norm")
    blocks = [block for layer in layers for block in _blocks_of(layer)]
    decoder = Decoder(layers, blocks, None if isinstance(norm, PPMissingLayer) else norm)
    for norm in decoder.norms:
        _check_norm(norm)
    return decoder


def is_plain(value: object, stock: type) -> bool:
    """Whether it is of vLLM's own class, or of a replacement for it that computes the same.

    Those are vllm-ascend's, and the norms that vLLM puts into transformers' models.
    """
    names = [prefix + stock.__name__ for prefix in ("Ascend", "TPAware", "AscendTPAware")]
    return type(value) is stock or type(value).__name__ in names


def weight_offset(norm: nn.Module) -> float:
    return 1.0 if isinstance(norm, GemmaRMSNorm) else 0.0


def _is_named(module: nn.Module, names: set[str]) -> bool:
    # EAGLE's draft models have Llama's class names but another forward, which returns the residual.
    source = type(module).__module__
    return type(module).__name__ in names and source.startswith(_PACKAGES) and "eagle" not in source


def _child(module: nn.Module, *names: str) -> nn.Module:
    if (name := _first_child(module, *names)) is None:
        raise UnknownShape(f"{type(module).__name__} has no {names[0]}")
    return module.get_submodule(name)


def _first_child(module: nn.Module, *names: str) -> str | None:
    return next((name for name in names if isinstance(getattr(module, name, None), nn.Module)), None)


def _blocks_of(layer: nn.Module) -> list[Block]:
    if not _is_named(layer, _LAYERS):
        raise UnknownShape(f"{type(layer).__name__} is not a known layer")
    if "forward" in vars(layer):  # it would hide the forward of a subclass of ours
        raise UnknownShape("a layer's forward is wrapped, as for offloading")
    attention, mlp = _child(layer, "self_attn", "linear_attn"), _child(layer, "mlp", "block_sparse_moe")
    output = _first_child(attention, "o_proj", "out_proj")
    down = _first_child(mlp, "down_proj")
    if output is None or (down is None and _first_child(mlp, "experts") is None):
        raise UnknownShape(f"{type(layer).__name__} has a block of an unknown shape")
    buffer = inspect.signature(attention.forward).parameters.get("output")
    if buffer and buffer.default is buffer.empty:  # Qwen3.5's, in vLLM 0.23
        raise UnknownShape("attention writes its sum into a buffer")
    for row in (getattr(attention, output), down and getattr(mlp, down)):
        if row is not None and not isinstance(row, RowParallelLinear):
            raise UnknownShape(f"a block ends in {type(row).__name__}")
    return [
        Block(_child(layer, "input_layernorm"), attention, _first_child(attention, "qkv_proj"), output),
        Block(_child(layer, "post_attention_layernorm"), mlp, _first_child(mlp, "gate_up_proj"), down),
    ]


def _check_norm(norm: Any) -> None:
    if not is_plain(norm, RMSNorm) and not is_plain(norm, GemmaRMSNorm):
        raise UnknownShape(f"{type(norm).__name__} is not a known norm")
    if not getattr(norm, "has_weight", True) or getattr(norm, "variance_size_override", None) is not None:
        raise UnknownShape("a norm has no weight, or covers only part of a row")

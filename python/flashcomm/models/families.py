"""The supported model families, and how each kind of block is split."""

from typing import Any

from flashcomm.models.attention import Attention
from flashcomm.models.mlp import GatedMLP
from flashcomm.models.sharder import Block

# By config.model_type: the decoder's class, and how each block of its layers is split, by the block's class.
FAMILIES: dict[str, tuple[str, dict[str, Block]]] = {
    "llama": ("LlamaModel", {"LlamaAttention": Attention(), "LlamaMLP": GatedMLP()}),
    "qwen2": ("Qwen2Model", {"Qwen2Attention": Attention(), "Qwen2MLP": GatedMLP()}),
    "qwen3": ("Qwen3Model", {"Qwen3Attention": Attention(), "Qwen3MLP": GatedMLP()}),
}


def family_of(hf_config: Any, name: str) -> tuple[str, dict[str, Block]]:
    model_type = getattr(hf_config, "model_type", None)
    if model_type not in FAMILIES:
        kind = f" (model type '{model_type}')" if model_type else ""
        raise ValueError(f"flashcomm does not support {name}{kind}; it supports {', '.join(FAMILIES)}")
    return FAMILIES[model_type]

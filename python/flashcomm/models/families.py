"""The supported model families, and how each kind of block is split."""

from typing import Any

from flashcomm.models.attention import Attention
from flashcomm.models.gated_delta import GatedDelta
from flashcomm.models.mlp import GatedMLP, SparseMoE
from flashcomm.models.sharder import Block

ATTENTION, DELTA, MLP, MOE = Attention(), GatedDelta(), GatedMLP(), SparseMoE()

# By config.model_type: the decoder's class, and how each block of its layers is split, by the block's class.
FAMILIES: dict[str, tuple[str, dict[str, Block]]] = {
    "llama": ("LlamaModel", {"LlamaAttention": ATTENTION, "LlamaMLP": MLP}),
    "qwen2": ("Qwen2Model", {"Qwen2Attention": ATTENTION, "Qwen2MLP": MLP}),
    "qwen3": ("Qwen3Model", {"Qwen3Attention": ATTENTION, "Qwen3MLP": MLP}),
    "qwen3_moe": ("Qwen3MoeModel", {"Qwen3MoeAttention": ATTENTION, "Qwen3MoeMLP": MLP, "Qwen3MoeSparseMoeBlock": MOE}),
    "qwen3_5": ("Qwen3_5TextModel", {"Qwen3_5Attention": ATTENTION, "Qwen3_5GatedDeltaNet": DELTA, "Qwen3_5MLP": MLP}),
    "qwen3_5_moe": (
        "Qwen3_5MoeTextModel",
        {"Qwen3_5MoeAttention": ATTENTION, "Qwen3_5MoeGatedDeltaNet": DELTA, "Qwen3_5MoeSparseMoeBlock": MOE},
    ),
}


def family_of(hf_config: Any, name: str) -> tuple[str, dict[str, Block]]:
    """The family of an unquantised model, or an error that calls it `name`."""
    model_type = getattr(hf_config, "model_type", "")
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None:
        kind = f" (model type '{model_type}')" if model_type else ""
        raise ValueError(f"flashcomm does not support {name}{kind}; it supports {', '.join(FAMILIES)}")
    if scheme := _quantization_scheme(hf_config) or _quantization_scheme(hf_config.get_text_config()):
        raise ValueError(
            f"{name} is already quantised with {scheme}, which flashcomm does not read; "
            "use the unquantised weights with quantization='w8a8_dynamic'"
        )
    return family


def _quantization_scheme(hf_config: Any) -> str | None:
    if scheme := getattr(hf_config, "quantize", None):  # as Ascend's msModelSlim marks it
        return str(scheme)
    if not (settings := getattr(hf_config, "quantization_config", None)):
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method") or settings.get("quant_algo") or settings
    return str(getattr(method, "value", method))

"""What differs between model types. `tests/hf/test_sweep.py` holds every line of it to the unsharded models."""

from dataclasses import dataclass, field
from typing import Any

from flashcomm.hf.plan import Plan
from flashcomm.hf.styles.experts import Layout
from flashcomm.hf.tested_types import TESTED_TYPES

# What the usual names mean. It fills the gaps in the plans of swept types, which vary between transformers' releases.
USUAL_PLAN: Plan = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "sinks"], "colwise"),
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "colwise"),
    **dict.fromkeys(["o_proj", "down_proj", "w2"], "rowwise"),
    **dict.fromkeys(["q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm", "indexer"], "replicate"),
}


GIVE_A_PLAN = (
    "choose a type that docs/supported.md lists, or write a plan as docs/models.md shows, pass it as plan= or "
    "--plan FILE, and test it with flashcomm check MODEL --plan FILE"
)


@dataclass(frozen=True)
class Family:
    plan: Plan = field(default_factory=dict)  # overrides the config's
    experts: Layout | None = None  # where transformers does not declare it
    sums_experts_apart: bool = False  # its MoE block does more than weigh and add its experts' results
    no_fc1: str = ""  # why FC1 cannot serve it
    whole_vocabulary: str = ""  # why the embedding and the head cannot be split
    refused: str = ""  # why it cannot be split at all
    fast: bool = False  # whether to probe it for the fast route, and its MoE blocks for `ParallelMoE`


_FAST = Family(fast=True)
_PACKED = Family({"qkv_proj": "packed_colwise", "gate_up_proj": "packed_colwise"})
_READS_EMBEDDING = "the model reads the embedding's weight itself"
_SEVERAL_STREAMS = "its layers mix several residual streams"
_PER_LAYER_INPUTS = "its layers take further inputs for every token"

# By the `model_type` of the config, or else of its text config, without any "_text".
_FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"], _FAST),
    **dict.fromkeys(["mixtral", "granite", "gemma2", "gemma3"], _FAST),
    "phi3": Family(_PACKED.plan, fast=True),
    **dict.fromkeys(["phi4_multimodal", "glm", "glm4"], _PACKED),
    **dict.fromkeys(["deepseek_v4", "hy_v4", "inkling2", "inkling2_loop", "qwen4"], Family(no_fc1=_SEVERAL_STREAMS)),
    **dict.fromkeys(["qwen4_exp", "qwen4_moe"], Family(no_fc1=_SEVERAL_STREAMS, whole_vocabulary=_READS_EMBEDDING)),
    "codegen": Family({"attn": "replicate"}),  # its projection is packed for four ranks
    "dory": Family(refused="its blocks take norms over all their heads and features"),
    "gemma3n": Family({"mlp": "replicate"}, no_fc1=_PER_LAYER_INPUTS),  # its sparsity needs all the features
    "gemma4": Family(no_fc1=_PER_LAYER_INPUTS, whole_vocabulary=_READS_EMBEDDING),
    "gemma4_unified_assistant": Family(refused="it drafts from the keys and values of another model"),
    "gpt2": Family({"attn.c_attn": "packed_colwise", "mlp.c_fc": "colwise", "c_proj": "rowwise"}),
    "gpt_oss": Family(experts=Layout(is_transposed=True, is_concatenated=False)),
    "kolibri1_1": Family({"self_attn": "replicate"}),  # its indexer reads the first query heads
    "llama4": Family(experts=Layout(is_transposed=True)),
    "longcat_flash": Family(sums_experts_apart=True),  # its identity experts would count once for each rank
    "minimax_m3_vl": Family({"gate_up_proj": "packed_colwise"}),
}


def text_config_of(config: Any) -> Any:
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def family_of(config: Any) -> Family:
    types = (getattr(each, "model_type", "").removesuffix("_text") for each in (config, text_config_of(config)))
    return next((_FAMILIES[model_type] for model_type in types if model_type in _FAMILIES), Family())


def is_tested_type(config: Any) -> bool:
    types = (getattr(each, "model_type", "") for each in (config, text_config_of(config)))
    return all(model_type.removesuffix("_text_model") in TESTED_TYPES for model_type in types)


def own_plan(config: Any) -> Plan:
    return {**(getattr(text_config_of(config), "base_model_tp_plan", None) or {}), **family_of(config).plan}


def check_supported(config: Any, name: str, has_plan: bool = False) -> None:
    """Refuses, by `name`, what the config alone rules out. `has_plan` says that the user gives a plan."""
    model_type = getattr(config, "model_type", "")
    title = f"{name} (model type '{model_type}')" if model_type else name
    if reason := family_of(config).refused:
        raise ValueError(f"flashcomm does not support {title}: {reason}; run it on one device, with transformers")
    if not (has_plan or own_plan(config) or is_tested_type(config)):
        raise ValueError(
            f"flashcomm does not support {title}, for which transformers has no tensor-parallel plan; " + GIVE_A_PLAN
        )
    if scheme := _quantization_scheme(config) or _quantization_scheme(text_config_of(config)):
        raise ValueError(
            f"{name} is already quantised with {scheme}, but flashcomm reads only GGUF, GPTQ, AWQ, compressed-tensors "
            "and msModelSlim (with its description), and only in from_pretrained; "
            "use the unquantised weights with quantization='w8a8_dynamic' or 'int4'"
        )


def _quantization_scheme(config: Any) -> str | None:
    if scheme := getattr(config, "quantize", None):  # as Ascend's msModelSlim marks it
        return str(scheme)
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method") or settings.get("quant_algo") or settings
    method = str(getattr(method, "value", method))
    return None if method == "gguf" else method  # transformers leaves this mark on weights that it has dequantised

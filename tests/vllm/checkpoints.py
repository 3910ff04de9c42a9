"""Small random models on disk: one of each family, a W8A8 one, a LoRA adapter and an EAGLE-3 draft model."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from reference import randn

LAYERS, HIDDEN, INTERMEDIATE, VOCABULARY = 2, 128, 320, 512
BLOCKS = 2 * LAYERS

_COMMON = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN2 = {"num_attention_heads": 4}  # vLLM derives its head size
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
FAMILIES = {
    "llama": {"num_attention_heads": 4, "head_dim": 64, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": _QWEN2,
    "qwen3": {},
    "qwen3_5_text": _QWEN3_5,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _QWEN2 | _MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _MOE,
    # It runs only in 16 bits, where rounding would turn a router's near tie. So every token takes every expert.
    "qwen3_5_moe_text": _QWEN3_5 | _MOE | {"shared_expert_intermediate_size": 64, "num_experts_per_tok": 4},
    "gpt2": _QWEN2,
}


def save_model(folder, family):
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # Large enough that the layers, and not the embedding, decide the next token. No two norms are alike.
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        noise = 0.1 * randn(*parameter.shape, seed=seed)
        parameter.copy_(parameter + noise if "norm" in name or "ln_" in name else noise)
    model.save_pretrained(folder)
    return folder


def save_tokenizer(folder):
    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def _save(folder, weights, config, names=("model.safetensors", "config.json")):
    save_file(weights, folder / names[0])
    (folder / names[1]).write_text(json.dumps(config))
    return folder


def _config_of(model):
    return json.loads((model / "config.json").read_text())


def save_w8a8(folder, model):
    weights = load_file(model / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    return _save(folder, weights, _config_of(model) | {"quantization_config": quantization})


def save_adapter(folder):
    weights = {}
    for index in range(LAYERS):
        name = f"base_model.model.model.layers.{index}.mlp.down_proj"
        weights[f"{name}.lora_A.weight"] = 0.2 * randn(8, INTERMEDIATE, seed=index)
        weights[f"{name}.lora_B.weight"] = 0.2 * randn(HIDDEN, 8, seed=LAYERS + index)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    return _save(folder, weights, config, ("adapter_model.safetensors", "adapter_config.json"))


def save_eagle3(folder, llama):
    """A draft model that reads the output of both layers."""
    source = load_file(llama / "model.safetensors")
    first = {name: weight for name, weight in source.items() if ".layers.0." in name and "bias" not in name}
    weights = {name.replace("model.layers.0", "midlayer"): weight for name, weight in first.items()}
    for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        weights[name] = weights[name].repeat(1, 2)  # of the embedding and the hidden states
    weights |= {"lm_head.weight": source["lm_head.weight"], "fc.weight": 0.1 * randn(HIDDEN, 2 * HIDDEN, seed=0)}
    weights |= {name: torch.ones(HIDDEN) for name in ("norm.weight", "midlayer.hidden_norm.weight")}
    config = _config_of(llama) | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config |= {"attention_bias": False, "mlp_bias": False, "draft_vocab_size": VOCABULARY}
    config |= {"eagle_aux_hidden_state_layer_ids": [1, 2], "num_aux_hidden_states": 2}
    return _save(folder, weights, config)

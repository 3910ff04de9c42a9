"""A small random Qwen2 on disk: plain, partly quantised, and a LoRA adapter for it."""

import json

import torch
from safetensors.torch import save_file

from reference import randn

LAYERS, HIDDEN, INTERMEDIATE, KV, VOCABULARY = 2, 128, 320, 64, 512

_CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}


def _weights():
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "lm_head.weight": (VOCABULARY, HIDDEN)}
    norms = ["model.norm.weight"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norms += [f"{layer}.input_layernorm.weight", f"{layer}.post_attention_layernorm.weight"]
        for name, rows in (("q", HIDDEN), ("k", KV), ("v", KV)):
            shapes[f"{layer}.self_attn.{name}_proj.weight"] = (rows, HIDDEN)
            shapes[f"{layer}.self_attn.{name}_proj.bias"] = (rows,)
        shapes[f"{layer}.self_attn.o_proj.weight"] = (HIDDEN, HIDDEN)
        shapes[f"{layer}.mlp.gate_proj.weight"] = shapes[f"{layer}.mlp.up_proj.weight"] = (INTERMEDIATE, HIDDEN)
        shapes[f"{layer}.mlp.down_proj.weight"] = (HIDDEN, INTERMEDIATE)
    # Large enough that the layers, and not the embedding, decide the next token.
    weights = {name: 0.15 * randn(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return weights | {name: torch.ones(HIDDEN) for name in norms}


def _save(folder, weights, config, names=("model.safetensors", "config.json")):
    save_file(weights, folder / names[0])
    (folder / names[1]).write_text(json.dumps(config))
    return folder


def save_qwen2(folder):
    return _save(folder, _weights(), _CONFIG)


def save_qwen2_with_int8_down_proj(folder):
    weights = _weights()
    for name in [name for name in weights if "down_proj" in name]:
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
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*gate_proj", "re:.*up_proj"],
    }
    return _save(folder, weights, _CONFIG | {"quantization_config": quantization})


def save_adapter(folder):
    weights = {}
    for index in range(LAYERS):
        name = f"base_model.model.model.layers.{index}.mlp.down_proj"
        weights[f"{name}.lora_A.weight"] = 0.2 * randn(8, INTERMEDIATE, seed=index)
        weights[f"{name}.lora_B.weight"] = 0.2 * randn(HIDDEN, 8, seed=LAYERS + index)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    return _save(folder, weights, config, ("adapter_model.safetensors", "adapter_config.json"))

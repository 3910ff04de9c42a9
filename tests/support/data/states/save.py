"""Wrote the files in this folder, under flashcomm at commit cdae4c2. They stand for users' files: never rewrite them.

torchrun --nproc-per-node 2 save.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

import flashcomm

COMMON = {"vocab_size": 13, "hidden_size": 12, "intermediate_size": 7, "num_hidden_layers": 1, "head_dim": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 3}
QWEN3 = {"num_attention_heads": 5, "num_key_value_heads": 1}
QWEN3_MOE = {**MOE, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "mlp_only_layers": [0]}
QWEN3_5 = {
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 3,
    "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 1], "partial_rotary_factor": 0.75},
}
QWEN3_5_MOE = {
    **QWEN3_5,
    **MOE,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "shared_expert_intermediate_size": 5,
}
LLAMA = {"hidden_size": 9, "num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
W8A8 = {"quantization": "w8a8_dynamic"}

MODELS = {
    "llama": ("llama", LLAMA, {}),
    "qwen2": ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}, {}),
    "qwen3": ("qwen3", QWEN3, {}),
    "qwen3_moe": ("qwen3_moe", {**QWEN3_MOE, "norm_topk_prob": True}, {}),
    "qwen3_5_text": ("qwen3_5_text", {**QWEN3_5, "linear_num_key_heads": 1, "linear_num_value_heads": 3}, {}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5_MOE, {}),
    "llama_w8a8": ("llama", LLAMA, W8A8),
    "qwen3_5_moe_text_w8a8_ep2": ("qwen3_5_moe_text", QWEN3_5_MOE, {**W8A8, "ep_size": 2}),
}


def save(name, module, **fields):
    states = [None, None]
    dist.all_gather_object(states, module.state_dict())
    if dist.get_rank() == 0:
        path = Path(sys.argv[1], f"{name}.pt")
        torch.save({**fields, "states": states}, path, _use_new_zipfile_serialization=False)  # which is smaller


dist.init_process_group("gloo")
torch.manual_seed(0)
torch.set_grad_enabled(False)

for name, (model_type, settings, options) in MODELS.items():
    settings = {"model_type": model_type, **COMMON, **TOKENS, **settings}
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        parameter.normal_(*((1, 0.3) if "norm" in key else (0, 0.3)))
    flashcomm.parallelize(model, config=flashcomm.Config(**options))
    ids = torch.randint(3, COMMON["vocab_size"], (2, 5))
    save(name, model, model_config=settings, flashcomm_config=options, input_ids=ids, logits=model(ids).logits)

for name, options in {"layers": {}, "layers_w8a8": W8A8}.items():
    config, x = flashcomm.Config(**options), torch.randn(5, 6)
    up = flashcomm.ColumnParallelLinear.from_linear(nn.Linear(6, 11), config=config)
    down = flashcomm.RowParallelLinear.from_linear(nn.Linear(11, 4), config=config)
    layers = nn.Sequential(up, down)
    save(name, layers, flashcomm_config=options, x=x, y=layers(x))
dist.destroy_process_group()

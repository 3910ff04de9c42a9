"""Small random models from transformers' own classes."""

import inspect

import torch
import transformers

# What this release of transformers calls the cache.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
VOCAB = 101
COMMON = {"vocab_size": VOCAB, "hidden_size": 36, "intermediate_size": 70, "num_hidden_layers": 2, "head_dim": 8}

PLAIN_EXPERTS = {"experts_implementation": "eager"}  # the default wants sizes that are multiples of 4
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
QWEN3_5 = {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}

CONFIGS = {
    # 9 heads on 3 KV heads, as in SmolLM2: two or four ranks split a group.
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
    "qwen2": {
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    # Fewer heads than eight ranks.
    "qwen3": {"num_attention_heads": 5, "num_key_value_heads": 1},
    "qwen3_moe": {
        **MOE,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
    # Three ranks split a key head's value heads, and eight outnumber them.
    "qwen3_5_text": {**QWEN3_5, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "qwen3_5_moe_text": {
        **QWEN3_5,
        **MOE,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "shared_expert_intermediate_size": 11,
    },
}


def rope(theta, kind="default", **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **options}}


def heads(count, kv_count, **others):
    return {"num_attention_heads": count, "num_key_value_heads": kv_count, **others}


GROUPED_ROUTER = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
}
GROUPED_ROUTER |= {"moe_intermediate_size": 7, "n_shared_experts": 1, "first_k_dense_replace": 1}
YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
GEMMA = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}

# The other families that are supported by name. Multipliers and options are those of a published model of each, and
# windows and thresholds are shrunk so that short inputs cross them. Two or three ranks split a group of heads.
PUBLISHED = {
    "mistral": heads(6, 3, sliding_window=4) | rope(1e4),
    "mixtral": heads(6, 3, num_local_experts=8, num_experts_per_tok=2) | rope(1e6),
    "gemma2": heads(4, 2, query_pre_attn_scalar=144, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    | GEMMA
    | {"attn_implementation": "eager"},
    "gemma3_text": heads(4, 1, query_pre_attn_scalar=168, **GEMMA)
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
    },
    "phi3": heads(9, 3, hidden_size=72, original_max_position_embeddings=4, max_position_embeddings=128)
    | rope(1e4, "longrope", partial_rotary_factor=0.75, short_factor=[1.0, 1.1, 1.2], long_factor=[1.0, 4.0, 30.0]),
    "glm4": heads(9, 3, attention_bias=True, partial_rotary_factor=0.5),
    "glm4_moe": heads(9, 3, attention_bias=True, use_qk_norm=True, partial_rotary_factor=0.5, **GROUPED_ROUTER)
    | {"routed_scaling_factor": 2.5},
    "deepseek_v3": heads(5, 5, q_lora_rank=12, kv_lora_rank=10, qk_rope_head_dim=8, qk_nope_head_dim=6, v_head_dim=4)
    | {"routed_scaling_factor": 2.5, "max_position_embeddings": 163840, **GROUPED_ROUTER}
    | rope(1e4, "yarn", factor=40.0, mscale=1.0, mscale_all_dim=1.0, **YARN),
    "gpt_oss": heads(9, 3, attention_bias=True, num_local_experts=4, num_experts_per_tok=2, swiglu_limit=7.0)
    | {"sliding_window": 4, "max_position_embeddings": 131072}
    | rope(1.5e5, "yarn", factor=32.0, truncate=False, **YARN),
    "qwen2_moe": heads(4, 4, shared_expert_intermediate_size=11, norm_topk_prob=False, **MOE),
    "qwen3_next": QWEN3_5
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 11, **MOE}
    | rope(1e7, partial_rotary_factor=0.25),
    "granite": heads(9, 3, embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.015625)
    | {"logits_scaling": 8.0, "tie_word_embeddings": True},
    "olmo2": heads(10, 5) | rope(5e5),
    "smollm3": heads(9, 3, no_rope_layers=[1, 0], tie_word_embeddings=True) | rope(5e6),
    "llama4_text": heads(10, 2, num_local_experts=4, num_experts_per_tok=1, intermediate_size_mlp=50, use_qk_norm=True)
    | {"interleave_moe_layer_step": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 4}
    | {"attn_temperature_tuning": True, "floor_scale": 2, "attn_scale": 0.1},
    "gpt2": {"n_embd": 40, "n_head": 5, "n_layer": 2, "n_positions": 32, "hidden_size": 40},
    "qwen2_5_vl_text": heads(9, 3, hidden_size=72) | rope(1e6, mrope_section=[2, 1, 1]),
    "qwen3_vl_text": heads(9, 3, num_hidden_layers=3) | rope(5e6, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
PUBLISHED["qwen3_vl_moe_text"] = PUBLISHED["qwen3_vl_text"] | MOE
ONLY_WITH_VISION = ("qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")


def settings_of(family):
    return {**COMMON, **(CONFIGS | PUBLISHED)[family], "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def randomize(model, seed=0, scale=0.2):
    """Every parameter random: norms of 1 and biases of 0 would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(1 + 0.3 * noise if "norm" in name else scale * noise)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.copy_(scale * torch.randn(buffer.shape, generator=generator))
    return model.eval().requires_grad_(False)


def tiny(family, kind=transformers.AutoModelForCausalLM, seed=0, scale=0.2, **overrides):
    if family in ONLY_WITH_VISION:
        return tiny_with_vision(family)
    settings = settings_of(family) | overrides
    return randomize(
        kind.from_config(transformers.AutoConfig.for_model(family, **settings), **PLAIN_EXPERTS), seed, scale
    )


IMAGE, IMAGE_START, IMAGE_END = 98, 99, 100


def tiny_with_vision(family):
    """As the published Qwen3.5 and Qwen-VL checkpoints are: a `ForConditionalGeneration`."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    if family.startswith("qwen3_vl"):
        vision |= {"depth": 2, "deepstack_visual_indexes": [0, 1]}
    text = {**COMMON, **(CONFIGS | PUBLISHED)[family]}
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=text,
        vision_config={**vision, "out_hidden_size": text["hidden_size"], "num_position_embeddings": 16},
        image_token_id=IMAGE,
        vision_start_token_id=IMAGE_START,
        vision_end_token_id=IMAGE_END,
    )
    return randomize(transformers.AutoModelForImageTextToText.from_config(config, **PLAIN_EXPERTS))


def image_prompt():
    ids = torch.tensor([[5, 6, IMAGE_START, *[IMAGE] * 6, IMAGE_END, 7]])
    pixels = torch.randn(24, 3 * 2 * 2 * 2, generator=torch.Generator().manual_seed(0))
    image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), **image}


def token_ids(*shape, seed=0):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def assert_matches(got, expected, tolerance=2e-4):
    """To within `tolerance` of the largest value."""
    assert got.shape == expected.shape, (got.shape, expected.shape)
    error = (got.cpu().double() - expected.double()).abs().max() / expected.abs().max()
    assert error <= tolerance, f"off by {error:.2e} of the largest value"


OPT_PLAN = {
    **{f"layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    "layers.*.self_attn.out_proj": " RowWise ",
    "embed_tokens": "embedding_rowwise",
    "lm_head": "colwise_gather_output",
}


def tiny_opt():
    sizes = {"hidden_size": 40, "word_embed_proj_dim": 40, "ffn_dim": 50, "num_attention_heads": 5}
    return randomize(transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, vocab_size=101, num_hidden_layers=2)))

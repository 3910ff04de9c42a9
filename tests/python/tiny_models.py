"""Small random models from transformers' own classes."""

import torch
import transformers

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


def randomize(model, seed=0, scale=0.2):
    """Every parameter random: norms of 1 and biases of 0 would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(1 + 0.3 * noise if "norm" in name else scale * noise)
    return model.eval().requires_grad_(False)


def tiny(family, kind=transformers.AutoModelForCausalLM, seed=0, scale=0.2, **overrides):
    settings = {**COMMON, **CONFIGS[family], "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, **overrides}
    return randomize(
        kind.from_config(transformers.AutoConfig.for_model(family, **settings), **PLAIN_EXPERTS), seed, scale
    )


IMAGE, IMAGE_START, IMAGE_END = 98, 99, 100


def tiny_with_vision(family):
    """As the published Qwen3.5 checkpoints are: a `ForConditionalGeneration`."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config={**COMMON, **CONFIGS[family]},
        vision_config={**vision, "out_hidden_size": COMMON["hidden_size"], "num_position_embeddings": 16},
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

"""Small random models from transformers' own classes."""

import torch
import transformers

VOCAB = 101
COMMON = {"vocab_size": VOCAB, "hidden_size": 36, "intermediate_size": 70, "num_hidden_layers": 2, "head_dim": 8}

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
    return randomize(kind.from_config(transformers.AutoConfig.for_model(family, **settings)), seed, scale)


def token_ids(*shape, seed=0):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def assert_matches(got, expected, tolerance=2e-4):
    """To within `tolerance` of the largest value."""
    assert got.shape == expected.shape, (got.shape, expected.shape)
    error = (got.cpu().double() - expected.double()).abs().max() / expected.abs().max()
    assert error <= tolerance, f"off by {error:.2e} of the largest value"

"""The benchmarks' model shapes, and the work that a step of each needs."""

import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

SHORT_PROMPT = 16
# Every contender's logits are compared on a prompt of CHECKED_PROMPT tokens, and on the steps up to CHECKED_TOKENS.
CHECKED_PROMPT, CHECKED_TOKENS = 8, 12
BYTES = 2  # of a bfloat16


class Shape(NamedTuple):
    config: dict[str, Any]  # for transformers' AutoConfig.for_model
    prompt: int  # the tokens of a timed prefill
    steps: int  # the decode steps of a turn


def _config(
    family: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int], vocabulary: int, **rest: Any
) -> dict[str, Any]:
    """`heads` is the number of query heads, that of KV heads, and their width."""
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    } | rest


_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    # SmolLM2-135M
    "small": Shape(_config("llama", 30, 576, 1536, (9, 3, 64), 49152), 512, 24),
    # Llama-3.2-1B
    "1B": Shape(_config("llama", 16, 2048, 8192, (32, 8, 64), 128256), 256, 6),
    # Qwen3-30B-A3B, with fewer layers and experts. From here on, the vocabularies are cut too.
    "MoE": Shape(
        _config("qwen3_moe", 6, 2048, 6144, (32, 4, 128), 16384, tie_word_embeddings=False) | _EXPERTS, 256, 12
    ),
    # Gemma-3-1B
    "Gemma": Shape(_config("gemma3_text", 26, 1152, 6912, (4, 1, 256), 16384, sliding_window=512), 256, 8),
    # Qwen3.5-0.8B
    "Qwen3.5": Shape(_config("qwen3_5_text", 24, 1024, 3584, (8, 2, 256), 16384, linear_num_value_heads=16), 256, 8),
    # The small shape's sizes in a family that takes the general route
    "SmolLM3": Shape(
        _config("smollm3", 30, 576, 1536, (9, 3, 64), 49152, pad_token_id=0, bos_token_id=1, eos_token_id=2), 512, 24
    ),
    # Llama-3.1-8B, with 8 of its layers
    "8B": Shape(_config("llama", 8, 4096, 14336, (32, 8, 128), 32768, tie_word_embeddings=False), 256, 4),
}


def config_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def prompts(vocabulary: int, batch: int, length: int) -> list[list[int]]:
    """The same on every call. Token 0 is left out, since it pads."""
    source = random.Random(0)
    return [source.choices(range(1, vocabulary), k=length) for _ in range(batch)]


def compared_logits(vocabulary: int) -> slice:
    """About a thousand, from every rank's share."""
    return slice(0, vocabulary, vocabulary // 1000)


class Work(NamedTuple):
    """What one token needs of a checkpoint: of the experts only those chosen, and nothing of the embedding table."""

    body: float  # the weights of the layers
    head: int
    layer_outputs: float  # the features that the first layer's matmuls write

    @classmethod
    def of(cls, folder: Path) -> "Work":
        config = config_of(folder)
        with safe_open(folder / "model.safetensors", "numpy") as stored:
            sizes = {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
        experts = sum(name.startswith("model.layers.0.mlp.experts.") for name in sizes) // 3
        body = outputs = 0.0
        for name, size in sizes.items():
            share = config["num_experts_per_tok"] / experts if ".experts." in name else 1
            if name not in ("model.embed_tokens.weight", "lm_head.weight"):
                body += share * math.prod(size)
            if name.startswith("model.layers.0.") and len(size) == 2:
                outputs += share * size[0]
        return cls(body, config["vocab_size"] * config["hidden_size"], outputs)

    @property
    def step_bytes(self) -> int:
        return round(BYTES * (self.body + self.head))

    def prefill_flops(self, tokens: int) -> float:
        """Of the matmuls with weights. Only the last token reaches the head."""
        return 2 * (tokens * self.body + self.head)

"""Writes a checkpoint of random bfloat16 weights, and beside it the logits that transformers computes from them."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from shapes import CHECKED_PROMPT, CHECKED_TOKENS, compared_logits, prompts
from torch import Tensor

from flashcomm.hf.loading import import_transformers

EXPECTED = "expected_logits.json"
_NOISE = 1_000_003  # a prime, so that no two rows of a matrix start at the same place in it


def write_random_model(folder: Path, settings: dict[str, Any]) -> None:
    """Does nothing if it has been written."""
    if (folder / EXPECTED).exists():
        return
    transformers = import_transformers()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    for converted in folder.glob("*.gguf"):
        converted.unlink()
    config.save_pretrained(folder)
    noise = torch.randn(_NOISE, generator=torch.Generator().manual_seed(0))
    tensors = {name: _weight(name, size, config.model_type, noise).bfloat16() for name, size in _stored_sizes(model)}
    save_file(tensors, folder / "model.safetensors")
    del tensors
    (folder / EXPECTED).write_text(json.dumps(_expected_logits(type(model).from_pretrained(folder))))


def _stored_sizes(model: Any) -> Iterator[tuple[str, Sequence[int]]]:
    """As published checkpoints have them, with three matrices for each expert."""
    for name, parameter in model.named_parameters():
        block, _, last = name.rpartition(".")
        if not block.endswith(".experts"):
            yield name, parameter.shape
            continue
        experts, rows, columns = parameter.shape
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for expert in range(experts):
            yield from ((f"{block}.{expert}.{part}.weight", (rows // len(parts), columns)) for part in parts)


def _weight(name: str, size: Sequence[int], family: str, noise: Tensor) -> Tensor:
    """Each matrix keeps its input's scale, and the embedding's is 1, so that tokens stay unlike through the layers."""
    if name.endswith("A_log"):
        return torch.linspace(1, 16, size[0]).log()
    if name.endswith("dt_bias"):  # steps of about 0.01: with larger ones, the decays underflow
        return torch.full(size, -4.6)
    if len(size) == 1:
        adds_one = family in ("gemma3_text", "qwen3_5_text") and "linear_attn" not in name
        return torch.full(size, 0.0 if adds_one else 1.0)
    is_plain_embedding = "embed_tokens" in name and family != "gemma3_text"  # Gemma multiplies its own
    scale, count = 1 if is_plain_embedding else size[-1] ** -0.5, torch.Size(size).numel()
    if family == "qwen3_moe" and "o_proj" in name:  # attention makes tokens alike, and they would share experts
        scale /= 4
    own = (scale * noise.roll(random.Random(name).randrange(_NOISE))[:count]).bfloat16()
    return own.repeat(-(-count // len(own)))[:count].view(*size)


@torch.no_grad()
def _expected_logits(model: Any) -> list[list[float]]:
    """It raises unless the weights make a fair load: normal activations, and tokens spread over the experts."""
    config = model.config
    routing = {"output_router_logits": True} if hasattr(config, "num_experts") else {}
    output = model(torch.tensor(prompts(config.vocab_size, 1, CHECKED_TOKENS)), output_hidden_states=True, **routing)
    for layer, hidden in enumerate(output.hidden_states):
        if not 0.1 < (scale := float(hidden.float().std())) < 100:
            raise RuntimeError(f"the random weights give layer {layer} activations of scale {scale}, far from 1")
    for layer, scores in enumerate(output.router_logits if routing else ()):
        used = len(scores.topk(config.num_experts_per_tok).indices.unique())
        by_chance = config.num_experts * (1 - (1 - config.num_experts_per_tok / config.num_experts) ** CHECKED_TOKENS)
        if used < 0.8 * by_chance:
            raise RuntimeError(f"layer {layer} routes to {used} experts, where even routing reaches {by_chance:.0f}")
    return output.logits[0, CHECKED_PROMPT - 1 :, compared_logits(config.vocab_size)].tolist()

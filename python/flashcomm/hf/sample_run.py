"""A short run that exercises a model, to compare two forms of it."""

from typing import Any

import torch
from torch import Tensor


def trial(model: Any, length: int = 7, steps: int = 2) -> Tensor:
    """The model's first output for each real token of a prefill and some cached steps, as float32 rows on the CPU.

    It runs one sequence, and then a batch with left padding. `length` counts the steps too.
    """
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    padded = torch.ones(3, length, dtype=torch.long, device="cpu")
    padded[1, :2] = 0
    generator, rows = torch.Generator().manual_seed(0), []
    for mask in (padded[:1], padded):
        ids = torch.randint(3, vocabulary // 2, mask.shape, generator=generator, device="cpu").to(model.device)
        mask, start = mask.to(model.device), 0
        cache: dict[str, Any] = {}
        for stop in range(length - steps, length + 1):
            with torch.no_grad():
                out = model(
                    ids[:, start:stop], attention_mask=mask[:, :stop], use_cache=True, return_dict=True, **cache
                )
            # transformers has renamed it.
            cache = {name: value for name, value in out.items() if name in ("cache", "past_key_values")}
            first = out[0].float().cpu()  # a classifier's has a row for each sequence
            rows.append(first[mask[:, start:stop].bool().cpu()] if first.dim() > 2 else first)
            start = stop
    return torch.cat(rows)


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the largest value; infinite if there is a NaN."""
    return float(
        ((got - expected).abs().max() / expected.abs().max()).nan_to_num(nan=float("inf"), posinf=float("inf"))
    )

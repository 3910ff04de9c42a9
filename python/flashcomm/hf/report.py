"""What was decided for a parallelized model, in words."""

import re
from collections import Counter

from torch import nn

from flashcomm.hf.decoder import Decoder, Layer


def find_decoder(model: nn.Module) -> Decoder | None:
    return next((module for module in model.modules() if isinstance(module, Decoder)), None)


def decoder_in(model: nn.Module) -> Decoder:
    if (decoder := find_decoder(model)) is None:
        raise ValueError(f"this {type(model).__name__} is not a parallelized transformers model")
    return decoder


def describe_blocks(model: nn.Module) -> dict[str, str]:
    """How each block is split, or why it stays whole, by name."""
    return dict(decoder_in(model)._report.blocks)


def describe_fast_route(model: nn.Module, device_type: str) -> dict[str, str]:
    """Whether each layer takes the fast route, and if not why, by name."""
    decoder = decoder_in(model)
    shared = decoder._fast.obstacle(decoder.config, device_type)
    own = [] if shared else decoder._fast.bind(decoder).obstacles
    obstacles = {name: shared or own[layer._index] for name, layer in model.named_modules() if isinstance(layer, Layer)}
    return {name: f"general route, not the fast one: {why}" if why else "fast route" for name, why in obstacles.items()}


def summarize(descriptions: dict[str, str]) -> list[str]:
    """A line for each set of modules that differ only in their layer's number."""
    alike = Counter((re.sub(r"\.\d+(?=\.|$)", ".*", name), text) for name, text in descriptions.items())
    return [f"{f'{count} x ' * (count > 1)}{name}: {text}" for (name, text), count in alike.items()]

"""Proves that the fast route computes what transformers' own code does, on a small float32 copy of a decoder.

The model's own weights would not do: they may be unloaded, or of a type too coarse to show a wrong multiplier.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from flashcomm.hf.sample_run import relative_error, trial

_SIZES = {
    **{"vocab_size": 32, "pad_token_id": None, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 3},
    **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 4},
}
_TOLERANCE = 1e-4  # of the largest hidden state; float32's rounding gives 1e-6


def probe(decoder: Any, make_fast: Callable[[Any], None]) -> str:
    """Why the fast route is unproved for a decoder; or nothing. `make_fast` puts a decoder on it, in place."""
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
        ):
            small = _small_copy(decoder)
            expected = trial(small)
            make_fast(small)
            error = relative_error(trial(small), expected)
    except Exception as cause:  # of any kind, since a new release of transformers may change anything
        return f"its probe failed with {cause!r}"
    return "" if error <= _TOLERANCE else f"its probe found transformers' own forward to differ by {error:.1%}"


def _small_copy(decoder: Any) -> Any:
    config = copy.deepcopy(decoder.config)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, size in _SIZES.items():
        if hasattr(config, name):
            setattr(config, name, size)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], *[next((kind for kind in kinds if kind != kinds[0]), kinds[0])] * 2]
    if hasattr(config, "mlp_only_layers"):
        config.mlp_only_layers, config.decoder_sparse_step = [0], 1
    config._experts_implementation = "eager"
    config.output_attentions = False
    small = type(decoder)(config).float().eval().requires_grad_(False)
    torch.default_generator.manual_seed(0)
    for parameter in small.parameters():
        parameter.normal_(std=0.4)
    return small

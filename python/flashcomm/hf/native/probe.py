"""Proves that the fast route computes what transformers' own code does, on a small float32 copy of a decoder.

The model's own weights would not do: they may be unloaded, or of a type too coarse to show a wrong multiplier.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.sample_run import relative_error

_SIZES = {
    **{"vocab_size": 32, "pad_token_id": None, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 3},
    **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 4, "num_local_experts": 4},
}
_IF_SET = {"sliding_window": 3, "attn_logit_softcapping": 1.0}  # so that a short run shows them
# Each batch's padding, and where its passes end: a prefill, more tokens on its cache, and decode steps.
_BATCHES = [([0], (4, 5)), ([1], (3,)), ([0, 2], (3, 5, 6))]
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
            expected = _run(small)
            make_fast(small)
            error = relative_error(_run(small), expected)
    except Exception as cause:  # of any kind, since a new release of transformers may change anything
        return f"its probe failed with {cause!r}"
    return "" if error <= _TOLERANCE else f"its probe found transformers' own forward to differ by {error:.1%}"


def _run(decoder: Any) -> Tensor:
    """The last hidden state of each real token."""
    generator, rows = torch.Generator().manual_seed(0), []
    for padding, stops in _BATCHES:
        mask = (torch.arange(stops[-1]) >= torch.tensor(padding)[:, None]).long()
        ids = torch.randint(decoder.config.vocab_size, mask.shape, generator=generator)
        cache: dict[str, Any] = {}
        for start, stop in itertools.pairwise((0, *stops)):
            out = decoder(ids[:, start:stop], attention_mask=mask[:, :stop], use_cache=True, return_dict=True, **cache)
            cache = {name: value for name, value in out.items() if name in ("cache", "past_key_values")}
            rows.append(out[0][mask[:, start:stop].bool()])
    return torch.cat(rows)


def _small_copy(decoder: Any) -> Any:
    config = copy.deepcopy(decoder.config)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, size in _SIZES.items():
        if hasattr(config, name):
            setattr(config, name, size)
    for name, value in _IF_SET.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[0], *[next((kind for kind in kinds if kind != kinds[0]), kinds[0])] * 2]
    if hasattr(config, "mlp_only_layers"):
        config.mlp_only_layers, config.decoder_sparse_step = [0], 1
    config._experts_implementation = "eager"
    config.output_attentions = config.output_hidden_states = config.output_router_logits = False
    small = type(decoder)(config).float().eval().requires_grad_(False)
    torch.default_generator.manual_seed(0)
    for parameter in small.parameters():
        parameter.normal_(std=0.4)
    return small

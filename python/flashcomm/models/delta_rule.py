"""Hides transformers' chunked gated delta rule from the compiler, which would unroll its loop for every length."""

import sys
from typing import Any

import torch
from torch import Tensor

from flashcomm.models.rewire import with_global

_RULE = "torch_chunk_gated_delta_rule"
_forwards: dict[type, Any] = {}


def prepare(kind: type[Any]) -> None:
    """Makes what `forward_of` needs for a class of block, as that cannot be done while tracing."""

    def rule(query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **options: Any) -> Any:
        if options["cu_seqlens"] is not None or options.get("seq_idx") is not None:  # packed sequences
            return getattr(sys.modules[kind.__module__], _RULE)(query, key, value, g=g, beta=beta, **options)
        normalize = options["use_qk_l2norm_in_kernel"]
        return _opaque_rule(kind.__module__, query, key, value, g, beta, options["initial_state"], normalize)

    if kind not in _forwards:
        _forwards[kind] = with_global(kind.forward, _RULE, rule)


def forward_of(kind: type[Any]) -> Any:
    compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return _forwards.get(kind, kind.forward) if compiling else kind.forward


@torch.library.custom_op("flashcomm::_delta_rule", mutates_args=())
def _opaque_rule(
    module: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    out, last_state = getattr(sys.modules[module], _RULE)(query, key, value, g=g, beta=beta, **options)
    return out.contiguous(), last_state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@_opaque_rule.register_fake
def _shapes(module: str, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    batch, _, heads, width = value.shape
    return query.new_empty(value.shape), query.new_empty(batch, heads, key.shape[3], width, dtype=torch.float32)

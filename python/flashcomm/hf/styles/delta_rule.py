"""Makes transformers' gated delta rules fit for the compiler and for a device's graphs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.hf.mixins import mix_in

_RULE = "torch_chunk_gated_delta_rule"


def keep_step_on_device(block: Any) -> None:
    """In transformers 5.5 the recurrent rule makes its zeros on the host, so each step would wait for a copy."""
    if rule := getattr(block, "recurrent_gated_delta_rule", None):
        block.recurrent_gated_delta_rule = partial(_on_device, rule)


def _on_device(rule: Callable[..., Any], query: Tensor, *args: Any, **kwargs: Any) -> Any:
    if query.is_cpu or torch.compiler.is_compiling():
        return rule(query, *args, **kwargs)
    with query.device:
        return rule(query, *args, **kwargs)


def hide_from_compiler(block: nn.Module) -> None:
    """It would unroll the chunked rule's loop for every length."""
    if hasattr(sys.modules[type(block).__module__], _RULE):
        mix_in(block, _OpaqueRule)


class _OpaqueRule(nn.Module):
    """While the block is traced, its module's rule is one op. The compiled code calls the rule itself."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return super().forward(*args, **kwargs)
        name = type(self).__module__
        # Older releases of transformers keep the rule on the block.
        owner, attribute = (self, _RULE[6:]) if hasattr(self, _RULE[6:]) else (sys.modules[name], _RULE)
        own = getattr(owner, attribute)

        def rule(query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **options: Any) -> Any:
            if options.get("cu_seqlens") is not None or options.get("seq_idx") is not None:  # packed sequences
                return own(query, key, value, g=g, beta=beta, **options)
            state, normalize = options["initial_state"], options["use_qk_l2norm_in_kernel"]
            return _opaque_rule(name, query, key, value, g, beta, state, normalize)

        setattr(owner, attribute, rule)
        try:
            return super().forward(*args, **kwargs)
        finally:
            setattr(owner, attribute, own)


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

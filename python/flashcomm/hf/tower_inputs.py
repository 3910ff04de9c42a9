"""Compares the inputs of a model that has towers, such as for images.

Each rank runs a tower whole, and unlike CPUs round its results differently. So the decoder cannot compare the
embeddings that it is given, and the models around it compare what they are made from.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashcomm._group import GroupInfo
from flashcomm.hf.lockstep import begin_pass, is_generating, turn


def compare_tower_inputs(model: Any, decoder: nn.Module, tp: GroupInfo) -> None:
    if model.config.get_text_config(decoder=True) is model.config:
        if model is not decoder:
            model._flashcomm_group = tp
            model.register_forward_pre_hook(_compare_kept_logits, with_kwargs=True)
        return
    for module in model.modules():
        if module is not decoder and decoder in module.modules():
            module._flashcomm_group = tp  # where `rebind` finds it
            module.register_forward_pre_hook(_compare_all if module is model else _compare_raw, with_kwargs=True)


def _compare_kept_logits(module: Any, _args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Without a tower, only the positions that the head is given pass the decoder by. A count shows in the calls."""
    if isinstance(kept := kwargs.get("logits_to_keep"), Tensor):
        _compare_all(module, (kept,), {})


def _compare_raw(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For an inner model, whose embeddings may come from a tower already."""
    _compare_all(module, args, kwargs | {"inputs_embeds": None})


def _compare_all(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tp = module._flashcomm_group
    with contextlib.nullcontext() if torch.compiler.is_compiling() else turn(tp):
        if not is_generating(tp):  # `generate` has compared its own
            leaves = tree_leaves([args, [kwargs[name] for name in sorted(kwargs)]])
            begin_pass(tp, next(module.parameters()).device, [x for x in leaves if isinstance(x, Tensor)], None)

"""Lets a model whose shares were measured take a `state_dict()` that was saved under others."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.config import Config
from flashcomm.hf.shares import without_weights
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.partition import Partition
from flashcomm.layers.reader import Reader
from flashcomm.layers.state import RECORD, saved_partition

Shard = Callable[[Any, Splitter], None]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
_CARRIED = (*_HOOKS, "_output_capturing_hooks_installed")
_OWN = ("generation_config", "_flashcomm_ranks")  # what a model keeps of its own, with its hooks


def follow_saved_shares(model: nn.Module, skeleton: Any, config: Config, shard: Shard) -> None:
    """`skeleton` is the model as it was before it was split, `without_weights`."""
    model.register_load_state_dict_pre_hook(partial(_deal_as_saved, skeleton, config, shard, _outline(model)))
    hooks: Any = model._load_state_dict_pre_hooks
    hooks.move_to_end(next(reversed(hooks)), last=False)


class _Zeros(Reader):
    _device = torch.device("cpu")

    def read(self, parameter: Tensor, index: tuple[slice | int, ...]) -> Tensor:
        return torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)[index]


def _outline(model: nn.Module) -> dict[tuple[str, str], Any]:
    """Its modules' classes, functions and plain settings."""
    outline: dict[tuple[str, str], Any] = {}
    for name, module in model.named_modules():
        members = {key: value for key, value in vars(module).items() if key[0] != "_"} | {"__class__": type(module)}
        outline |= {
            (name, key): value
            for key, value in members.items()
            if isinstance(value, (int, float, str)) or (name and callable(value))
        }
    return outline


def _shapes(state: Mapping[str, Tensor], prefix: str = "") -> set[tuple[str, torch.Size]]:
    return {
        (name.removeprefix(prefix), each.shape)
        for name, each in state.items()
        if name.startswith(prefix) and not name.endswith(RECORD)
    }


def _deal_as_saved(
    skeleton: Any, config: Config, shard: Shard, outline: Any, model: Any, state: Any, prefix: str, meta: Any, *_: Any
) -> None:
    own, recorded = model._flashcomm_partition, saved_partition(state, prefix, meta)
    saved = recorded or Partition(own.rank, (1,) * own.size)
    if saved == own or (saved.rank, saved.size) != (own.rank, own.size):
        return
    held, given = model.state_dict(keep_vars=True), _shapes(state, prefix)
    if not recorded and given < _shapes(held):
        return

    layer = next(module for module in model.modules() if isinstance(module, ParallelLayer))
    new = without_weights(skeleton)
    if (dtype := getattr(model, "dtype", None)) != getattr(new, "dtype", None):
        new.to(dtype)
    with torch.inference_mode(False):
        shard(new, Splitter(layer._tp, dataclasses.replace(config, shares=saved.shares), _Zeros()))
    wanted = new.state_dict(keep_vars=True)
    lacking, fits_as_it_is = _shapes(wanted) - given, not recorded and given >= _shapes(held)
    if fits_as_it_is and lacking:
        return
    changes = {key: value for key, value in _outline(model).items() if outline.get(key) != value}
    if fits_as_it_is:
        why = "it records no shares, and fits both"
    elif lacking:
        why = f"that is done only from a whole state, and this one has no '{min(lacking)[0]}' of the right shape"
    else:
        why = next((f"that would undo your change to {name}" for (name, _), v in changes.items() if callable(v)), "")
    if why:
        raise RuntimeError(
            f"the model has the shares {own.shares}, and cannot be dealt anew for a state of {saved.shares}: {why}. "
            "Load the model with the Config(shares=...) under which the state was saved"
        )

    new.load_state_dict({name: held[name] for name in wanted if wanted[name].is_meta}, strict=False, assign=True)
    outline.update(_outline(new))
    modules = dict(new.named_modules())
    for name, module in model.named_modules():
        changes |= {(name, key): value for key, value in vars(module).items() if key in (*_CARRIED, "training")}
    for (name, key), value in changes.items():
        if name in modules:
            vars(modules[name])[key] = value
    vars(model).update({key: value for key, value in vars(new).items() if "hook" not in key and key not in _OWN})

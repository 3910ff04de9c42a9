"""Keeps a rank's `state_dict()` from being loaded where it would give wrong answers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from flashcomm._group import GroupInfo

_RANK, _SIZE = "flashcomm_rank", "flashcomm_group_size"  # in saved files, so these names are for ever


def bind_state_to_rank(module: nn.Module, tp: GroupInfo) -> None:
    """Makes `module` record its rank in its state's `_metadata`, and refuse a state that records another.

    The refusal comes before anything inside `module` is written. A state that records no rank loads.
    """
    module.register_state_dict_post_hook(partial(_record_rank, tp.rank, tp.size))
    module._register_load_state_dict_pre_hook(partial(_check_rank, tp.rank, tp.size))


def _record_rank(rank: int, size: int, module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata.update({_RANK: rank, _SIZE: size})


def _check_rank(rank: int, size: int, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    saved_rank, saved_size = metadata.get(_RANK, rank), metadata.get(_SIZE, size)
    if (saved_rank, saved_size) != (rank, size):
        raise RuntimeError(
            f"this state was saved on rank {saved_rank} of {saved_size}, but is being loaded on rank {rank} of {size}; "
            "a state holds one rank's shards, so save one for each rank and load it on that rank"
        )


def check_quantized_alike(module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    """Refuses to copy between floating-point and integer weights, which torch would do without their scales."""
    for name, held in module.named_parameters():
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given.is_floating_point() != held.is_floating_point():
            raise RuntimeError(
                f"'{prefix}{name}' is {given.dtype} in the state, but {held.dtype} in the layer; load a state under "
                "the Config.quantization that saved it, or give whole tensors to the layer's load_weight"
            )

"""Keeps a rank's `state_dict()` from being loaded where it would give wrong answers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm.layers.partition import Partition

# In saved files, so these names are for ever. The first is a tensor of the rank and then every rank's share. Version 1
# had even shares, and the other two in its `_metadata`, which a plain dict and safetensors lose.
RECORD, _RANK, _SIZE = "flashcomm_shard", "flashcomm_rank", "flashcomm_group_size"


def bind_state_to_rank(module: nn.Module, partition: Partition) -> None:
    """Makes `module` record in its state which shard it holds, and refuse a state that records another.

    The refusal comes before anything inside `module` is written. A state that records nothing loads.
    """
    vars(module)["_flashcomm_partition"] = partition
    vars(module)[RECORD] = None  # torch's distributed checkpoints look every key of a state up as an attribute
    module.register_state_dict_post_hook(_record)
    module.register_load_state_dict_pre_hook(_check)


def saved_partition(state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> Partition | None:
    if (record := state.get(prefix + RECORD)) is not None and not record.is_meta:
        rank, *shares = map(int, record.tolist())
        return Partition(rank, tuple(shares))
    return Partition(metadata[_RANK], (1,) * metadata[_SIZE]) if _RANK in metadata else None


def _record(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    own = module._flashcomm_partition
    state[prefix + RECORD] = torch.tensor([own.rank, *own.shares], device="cpu")


def _check(module: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    own, saved = module._flashcomm_partition, saved_partition(state, prefix, metadata)
    state.pop(prefix + RECORD, None)  # from torch's copy
    if saved and (saved.rank, saved.size) != (own.rank, own.size):
        raise RuntimeError(
            f"this state was saved on rank {saved.rank} of {saved.size}, but is being loaded on rank {own.rank} of "
            f"{own.size}; a state holds one rank's shards, so save one for each rank and load it on that rank"
        )
    if saved and saved != own:
        raise RuntimeError(
            f"this state was saved with the shares {saved.shares}, but is being loaded with {own.shares}; "
            f"load it under Config(shares={saved.shares})"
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

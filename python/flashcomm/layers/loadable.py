"""Layers that are built from sizes, and then take their share of a checkpoint's whole tensors, one at a time."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flashcomm import _huge_pages
from flashcomm._compare import find_difference, summary
from flashcomm._group import GroupInfo, GroupLike
from flashcomm.config import Config
from flashcomm.layers.base import ParallelLayer
from flashcomm.layers.lazy_slice import as_loadable
from flashcomm.layers.state import RECORD
from flashcomm.quantization import Shard, scheme_of
from flashcomm.quantization.scheme import check_float

Device = torch.device | str | None


class LoadableLayer(ParallelLayer):
    """A layer of one or more weight matrices, each of which a checkpoint stores apart and a shard id names."""

    def __init__(self, group: GroupLike | GroupInfo, config: Config | None) -> None:
        super().__init__(group, config)
        self._scheme = scheme_of(self._config, self._tp.device_type)
        self._shards: dict[Hashable, Shard] = {}
        self._tensor_names = self._scheme.tensor_names
        self._computed: set[Hashable] = set()  # the shard ids whose scales were computed here, not loaded
        self._difference = ""  # between the modules from which the ranks cut their shares

    def load_weight(self, name: str, tensor: Tensor, shard_id: Hashable = None) -> None:
        """Copies this rank's share of a whole tensor into the layer. It talks to no other rank.

        Args:
            name: `"weight"`, `"bias"`, or `"weight_scale"` for a stored int8 weight. They may come in any order.
            tensor: As the checkpoint stores it, or from safetensors' `get_slice`, of which only the share is read.
                A quantised layer quantises a floating-point weight.
            shard_id: Which of the layer's matrices it belongs to, if there are several.
        """
        try:
            self._check_loadable(name, shard_id)
            with torch.inference_mode():  # which may write to tensors made in either mode
                self._load(name, as_loadable(name, tensor), shard_id)
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} cannot load {_describe(name, shard_id)}: {error}") from None

    def _check_loadable(self, name: str, shard_id: Hashable) -> None:
        if not self._shards:
            raise ValueError("it was given a shard, and does not know of which whole; build it with from_sizes")
        if name not in self._tensor_names:
            raise ValueError(f"it holds only {', '.join(self._tensor_names)}")
        if shard_id not in self._shards:
            raise ValueError(f"shard_id must be one of {_first_few([repr(known) for known in self._shards])}")
        if name not in ("weight", "bias") and shard_id in self._computed:
            raise ValueError("its scales were computed from a floating-point weight; load the quantised weight first")

    def _load(self, name: str, tensor: Tensor, shard_id: Hashable) -> None:
        shard = self._shards[shard_id]
        if name == "bias":
            pieces = {name: shard.of_vector(check_float(tensor))}
        else:
            pieces = self._scheme.slice(name, tensor, shard, self._like)
        awaited = {held for held in pieces if (held, shard_id) in self._missing}
        if name in awaited and len(awaited) < len(pieces):
            raise ValueError(f"it is {tensor.dtype}, but its scales were loaded for a quantised weight")
        for held, piece in pieces.items():
            if piece.numel() or (piece.dim() == 2 and len(piece)):  # rows of no features are packed too
                self._scheme.write(*self._destination(held, shard_id), piece)
        if name == "weight":
            if shard_id in self._computed:  # those scales belonged to the previous weight
                self._missing.update((held, shard_id) for held in self._scheme.tensor_names)
            self._computed = self._computed | {shard_id} if len(pieces) > 1 else self._computed - {shard_id}
        self._missing.difference_update((held, shard_id) for held in pieces)
        self._difference = ""  # from now on, an error names what is yet to be replaced

    def _destination(self, name: str, shard_id: Hashable) -> tuple[Tensor, int]:
        """The held tensor to which this rank's share of a stored one goes, and its first row there."""
        raise NotImplementedError

    def _hold(self, shards: Mapping[Any, Shard]) -> None:
        """Notes that the layer was built from these shards of floating-point weights."""
        self._shards = dict(shards)
        self._computed = set(shards) if len(self._scheme.tensor_names) > 1 else set()

    def _compare_source(self, module: nn.Module) -> None:
        """Collective. Shares that were cut from different modules count as not loaded, so they may yet be replaced."""
        state = module.state_dict()
        if self._tp.size > 1 and not any(value.is_meta for value in state.values()):
            self._difference = find_difference({name: summary(value) for name, value in state.items()}, self._tp)
        if self._difference:
            self._missing = {(name, shard_id) for shard_id in self._shards or [None] for name in self._tensor_names}

    def _allocate(self, shards: Mapping[Any, Shard], device: Device, *holders: nn.Module) -> None:
        """Gives memory to the meta tensors of the layer and `holders`, and notes that all are yet to be loaded."""
        device = torch.get_default_device() if device is None else torch.device(device)
        if device.type == "meta":
            raise ValueError(f"{type(self).__name__} needs a real device to load into; its memory is not initialised")
        for module in (self, *holders):
            _huge_pages.allocate(module, device)
        self._shards = dict(shards)
        self._missing = {
            (name, shard_id) for shard_id, shard in shards.items() if shard.rows for name in self._tensor_names
        }

    def _not_loaded(self) -> str:
        if self._difference:
            return (
                f"{type(self).__name__} was cut from weights that differ between the ranks: {self._difference}; "
                f"seed the ranks alike, or replace them with {'load_weight or ' * bool(self._shards)}load_state_dict"
            )
        missing = _first_few(sorted(_describe(*entry) for entry in self._missing))
        return f"{type(self).__name__} has not been given {missing}; call load_weight for each, or load_state_dict"

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if self._missing and all(
            getattr(state.get(prefix + key), "shape", None) == held.shape
            for key, held in self.state_dict().items()
            if key != RECORD
        ):
            self._missing.difference_update([entry for entry in self._missing if entry[0] in self._tensor_names])


def meta_tensor(*shape: int, dtype: torch.dtype | None) -> Tensor:
    """What a layer is first built around, so that no floating-point copy of a quantised weight is ever allocated."""
    return torch.empty(shape, dtype=dtype, device="meta")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} is {size!r}, but must be a whole number, 1 or more")


def _describe(name: str, shard_id: Hashable) -> str:
    return f"'{name}'" if shard_id is None else f"'{name}' of {shard_id!r}"


def _first_few(items: list[str], count: int = 6) -> str:
    return ", ".join(items[:count]) + (f" and {len(items) - count} more" if len(items) > count else "")

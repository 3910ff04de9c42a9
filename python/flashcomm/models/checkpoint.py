"""Reads slices of a model's parameters from safetensors files."""

import contextlib
import json
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flashcomm.layers.shares import Reader

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}
# A file's mapped pages count as the process's memory until it is closed, so it is reopened after this much.
_BYTES_PER_MAPPING = 16 << 20
_SMALLEST_MAPPING = 1 << 20


class _Stored(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str


class Checkpoint:
    """The tensors in a folder's `model.safetensors`, or in the files that its index lists."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, _Stored] = {}
        for file in _weight_files(folder):
            with _open(file) as opened:
                for name in opened.keys():  # noqa: SIM118
                    stored = opened.get_slice(name)
                    self.tensors[name] = _Stored(file, stored.get_shape(), stored.get_dtype())
        self._mapped: tuple[Path, Any] | None = None
        self._touched = 0

    def read(self, name: str, index: tuple[slice | int, ...]) -> Tensor:
        file, shape, _ = self.tensors[name]
        if self._mapped is None or self._mapped[0] != file or self._touched > _BYTES_PER_MAPPING:
            self._mapped, self._touched = (file, _open(file)), 0
        piece: Tensor = self._mapped[1].get_slice(name)[index]
        self._touched += piece.nbytes // piece.shape[-1] * shape[-1] if len(shape) > 1 else piece.nbytes
        return piece

    def dtype(self) -> torch.dtype:
        return next(
            (_DTYPES[stored.dtype] for stored in self.tensors.values() if stored.dtype in _DTYPES), torch.float32
        )

    def holds_own_head(self) -> bool:
        """Whether an `lm_head` is stored that is no copy of the embedding. transformers then unties them."""
        embedding = next((name for name in _stored_names("embed_tokens.weight") if name in self.tensors), None)
        if embedding is None or "lm_head.weight" not in self.tensors:
            return False
        rows = self.tensors[embedding].shape[0]
        pieces = [(slice(start, min(start + 1024, rows)),) for start in range(0, rows, 1024)]
        return self.tensors["lm_head.weight"].shape != self.tensors[embedding].shape or not all(
            torch.equal(self.read(embedding, piece), self.read("lm_head.weight", piece)) for piece in pieces
        )

    def check(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.tensors:
            raise ValueError(f"the checkpoint in '{self.folder}' has no tensor '{name}'")
        file, stored_shape, dtype = self.tensors[name]
        if dtype not in _DTYPES:
            raise ValueError(f"'{name}' in '{file}' is already quantised, as {dtype}, which flashcomm does not read")
        if stored_shape != list(shape):
            raise ValueError(f"'{name}' in '{file}' is {stored_shape}, but config.json makes it {list(shape)}")


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if (folder / "quant_model_description.json").exists():
        raise ValueError(f"'{folder}' is already quantised with msModelSlim, which flashcomm does not read")
    if single.exists():
        return [single]
    if not index.exists():
        raise FileNotFoundError(
            f"'{folder}' has neither {single.name} nor {index.name}; "
            "load any other format with transformers, and call flashcomm.parallelize"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"'{index}' is damaged: {error!r}") from error


def _open(file: Path) -> Any:
    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint's file '{file}' is missing")
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"'{file}' is truncated or damaged: {error}") from error


class CheckpointReader(Reader):
    """Gives a model on the meta device its weights. Making one checks that the checkpoint has them all."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        # By parameter: the tensor that holds it, or for stacked experts that are stored apart, their projections.
        self._names: dict[Tensor, str] = {}
        self._apart: dict[Tensor, tuple[str, list[str]]] = {}

        aliases: dict[Tensor, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(parameter, []).extend(_stored_names(name))
        for shared, names in aliases.items():
            self._locate(shared, names)

    def _locate(self, parameter: Tensor, names: list[str]) -> None:
        tensors = self._checkpoint.tensors
        for name in names:
            experts, _, kind = name.rpartition(".")
            parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(kind)
            if name in tensors:
                self._checkpoint.check(name, parameter.shape)
                self._names[parameter] = name
                return
            if parts and any(f"{experts}.{expert}.down_proj.weight" in tensors for expert in range(len(parameter))):
                shape = [parameter.shape[1] // len(parts), parameter.shape[2]]
                for expert in range(len(parameter)):
                    for part in parts:
                        self._checkpoint.check(f"{experts}.{expert}.{part}.weight", shape)
                self._apart[parameter] = experts, parts
                return
        self._checkpoint.check(names[0], parameter.shape)

    def read(self, parameter: Tensor, index: tuple[Any, ...]) -> Tensor:
        if parameter in self._names:
            return self._checkpoint.read(self._names[parameter], index)
        (experts, parts), (expert, rows, *rest) = self._apart[parameter], index
        part, start = divmod(rows.start or 0, parameter.shape[1] // len(parts))  # a slice never spans gate and up
        rows = rows if rows.start is None else slice(start, start + rows.stop - rows.start)
        return self._checkpoint.read(f"{experts}.{expert}.{parts[part]}.weight", (rows, *rest))

    def empty(self, parameter: Tensor, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape) * parameter.element_size()
        if self._device.type != "cpu" or size < _SMALLEST_MAPPING:
            return torch.empty(shape, dtype=parameter.dtype, device=self._device)
        # Not from malloc, whose heap would keep the holes that weights leave when they are quantised and dropped.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=parameter.dtype).view(*shape)


def _stored_names(name: str) -> list[str]:
    """What a checkpoint may call a parameter: it may come from the model with or without its head or vision tower."""
    inner = name.removeprefix("model.").removeprefix("language_model.")
    return [name, f"model.{inner}", f"model.language_model.{inner}", inner]

"""What the formats have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.loading.checkpoint import FLOAT_FORMATS, Checkpoint, StoredTensor, open_checkpoint
from flashcomm.hf.loading.lazy import Box
from flashcomm.hf.loading.repository import Repository
from flashcomm.hf.prequantized import StoredLinear, channels
from flashcomm.quantization import W8A8_DYNAMIC, W8A8_STATIC

INTEGERS_OR_FLOATS = ("I8", "I32", "I64", *FLOAT_FORMATS)


class Int8Linear(StoredLinear):
    """A layer with an int8 weight. Making one checks its tensors, and takes all but the weight and the bias."""

    weight: StoredTensor

    def __init__(self, checkpoint: Checkpoint, name: str, is_static: bool) -> None:
        super().__init__(checkpoint.tensors[f"{name}.weight"], checkpoint.tensors.get(f"{name}.bias"))
        self._checkpoint, self._name = checkpoint, name
        self.scheme = W8A8_STATIC if is_static else W8A8_DYNAMIC
        if self.weight.format != "I8" or len(self.weight.shape) != 2:
            raise ValueError(f"{self.weight} is {describe(self.weight)}, but a W8A8 weight must be an I8 matrix")
        if (bias := checkpoint.tensors.get(f"{name}.bias")) and bias.shape != self.weight.shape[:1]:
            raise ValueError(f"{bias} is {describe(bias)}, but must be [{self.weight.shape[0]}]")
        self._input_scale: StoredTensor | None = None
        self._input_offset: StoredTensor | None = None
        self._weight_offset: StoredTensor | None = None

    def as_weight(self) -> "QuantizedWeight":
        return QuantizedWeight(self, self.weight)

    def _has(self, suffix: str) -> bool:
        return f"{self._name}.{suffix}" in self._checkpoint.tensors

    def _take(self, suffix: str, formats: Collection[str] = FLOAT_FORMATS, *, per_channel: bool = True) -> StoredTensor:
        if not self._has(suffix):
            raise self._checkpoint.lacks(f"{self._name}.{suffix}")
        tensor, rows = self._checkpoint.tensors.pop(f"{self._name}.{suffix}"), self.weight.shape[0]
        if tensor.format not in formats:
            raise ValueError(f"{tensor} is {describe(tensor)}, but must be {' or '.join(formats)}")
        if tensor.shape.numel() != 1 and not (per_channel and tensor.shape in ((rows,), (rows, 1))):
            wanted = "one value" + f", or one for each of {rows} output channels" * per_channel
            raise ValueError(f"{tensor} is {describe(tensor)}, but must hold {wanted}; flashcomm reads no finer scales")
        return tensor

    def _take_weight_offset(self, suffix: str) -> None:
        self._weight_offset = self._take(suffix, INTEGERS_OR_FLOATS) if self._has(suffix) else None

    def _drop(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self._checkpoint.tensors.pop(f"{self._name}.{suffix}", None)

    @abstractmethod
    def _read_scales(self, rows: range) -> Tensor: ...

    def read_scales(self, rows: range) -> Tensor:
        if self._weight_offset and channels(self._weight_offset, rows).any():
            raise ValueError(f"{self._weight_offset} is not zero, and flashcomm does not read asymmetric weights")
        if not (scales := self._read_scales(rows)).isfinite().all():
            raise ValueError(f"the scales of {self.weight} are not all finite")
        return scales

    def read_input_range(self) -> tuple[float, float]:
        scale, offset = (float(channels(t, range(1))) if t else 0.0 for t in (self._input_scale, self._input_offset))
        if not (0 < scale < math.inf and math.isfinite(offset)):
            raise ValueError(
                f"{self._input_scale} is {scale} with the offset {offset}, but must be positive and finite"
            )
        return scale, offset

    def read_values(self, box: Box) -> Tensor:
        scales = self.read_scales(range(box[0].start, box[0].stop))
        if self.scheme is W8A8_STATIC:
            scales /= self.read_input_range()[0]
        return self.weight.read(box) * scales[:, None]


class QuantizedWeight(StoredTensor):
    """A quantised weight among a checkpoint's tensors. Read as one of them, as a router's is, it gives real values."""

    def __init__(self, layer: StoredLinear, codes: StoredTensor, shape: tuple[int, int] | None = None) -> None:
        self.name, self.file, self.format = codes.name.rpartition(".")[0] + ".weight", codes.file, codes.format
        self.layer, self.shape, self._codes = layer, torch.Size(shape or codes.shape), codes

    def __str__(self) -> str:
        return str(self._codes)

    def read(self, box: Box) -> Tensor:
        return self.layer.read_values(box)

    def check_is_float(self) -> None:
        """It has its scales."""


class Format(ABC):
    title: str
    code_suffixes: tuple[str, ...] = ("weight",)  # of the tensors by which its layers are found
    # If it is one file with its own config:
    file: Path | None = None
    settings: dict[str, Any] | None = None

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def open(self, hf_config: Any) -> Checkpoint:
        """The checkpoint with only the tensors that a model has, each quantised one as a `QuantizedWeight`."""
        checkpoint = self._open_files(hf_config)
        names = [name.rpartition(".") for name in checkpoint.tensors]
        for name in dict.fromkeys(name for name, _, suffix in names if suffix in self.code_suffixes):
            if weight := self._layer(checkpoint, name):
                checkpoint.tensors[f"{name}.weight"] = weight
        return checkpoint

    def _open_files(self, hf_config: Any) -> Checkpoint:
        return open_checkpoint(self._repository, hf_config)

    @abstractmethod
    def _layer(self, checkpoint: Checkpoint, name: str) -> QuantizedWeight | None:
        """The weight of the layer of this name, if it is quantised."""

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"'{self._repository.name}' is already quantised with {self.title}'s {what}, which flashcomm does not "
            "read; it reads integer weights of 4 or 8 bits, and int8 W8A8, static or dynamic"
        )


def setting(hf_config: Any, name: str) -> Any:
    """Published configs have it at either level."""
    return getattr(hf_config, name, None) or getattr(hf_config.get_text_config(decoder=True), name, None)


def describe(tensor: StoredTensor) -> str:
    return f"{tensor.format} {list(tensor.shape)}"

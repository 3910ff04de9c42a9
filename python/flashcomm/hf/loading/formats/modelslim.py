"""Ascend's msModelSlim: a description that gives each tensor's type, beside the weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.loading.checkpoint import FLOAT_FORMATS, Checkpoint, open_entry, read_headers
from flashcomm.hf.loading.formats.base import INTEGERS_OR_FLOATS, Format, Int8Linear, QuantizedWeight, setting
from flashcomm.hf.loading.formats.grouped import SCALE_FORMATS, GroupedLinear, rows_of
from flashcomm.hf.loading.repository import Repository, read_json
from flashcomm.hf.prequantized import channels

_DESCRIPTION = "quant_model_description"
_TYPES = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")


class ModelSlim(Format):
    title = "msModelSlim"

    @classmethod
    def find(cls, repository: Repository, hf_config: Any) -> "ModelSlim | None":
        # The older tool puts the type in its files' names, and its users put it in config.json.
        named = str(setting(hf_config, "quantize") or "").strip().lower()
        file = repository.find(f"{_DESCRIPTION}.json")
        if not file and named.isidentifier():
            file = repository.find(f"{_DESCRIPTION}_{named}.json")
        if not file and repository.is_local:
            file = _only(repository, f"{_DESCRIPTION}_*.json")
        if file:
            return cls(repository, read_json(file))
        settings = setting(hf_config, "quantization_config")  # where early releases of vllm-ascend looked for it
        return cls(repository, settings) if isinstance(settings, dict) and "model_quant_type" in settings else None

    def __init__(self, repository: Repository, description: dict[str, Any]) -> None:
        super().__init__(repository)
        self._model_type = str(description.get("model_quant_type", "")).lower()
        self._pairs_rows = description.get("version") == "1.0.0"  # in W4A8
        self._types = {name: str(kind).strip().upper() for name, kind in description.items() if "." in name}
        for name, kind in self._types.items():
            if kind not in _TYPES:
                raise self.refusal(f"{kind} (in '{name}')")
        for name, kind in description.items():
            if kind and name.endswith(("_quant_type", "_cache_type")) and name != "model_quant_type":
                raise self.refusal(f"{name} {kind}")
        if "quarot" in (description.get("metadata") or ()):
            raise self.refusal("online QuaRot rotations")

    def _open_files(self, hf_config: Any) -> Checkpoint:
        checkpoint = self._find_weights()
        # Older files keep a smoothed norm inside a wrapper. What they have under the norm's own name may be stale.
        for name in [name for name in checkpoint.tensors if name.endswith((".module.weight", ".module.bias"))]:
            norm, _, suffix = name.rpartition(".module.")
            if len(checkpoint.tensors[name].shape) == 1:
                checkpoint.tensors[f"{norm}.{suffix}"] = checkpoint.tensors.pop(name)
        return checkpoint

    def _find_weights(self) -> Checkpoint:
        """The tool's own names come first, since the float model's index is often copied along with its config."""
        repository = self._repository
        typed = [f"quant_model_weight_{self._model_type}"] * self._model_type.isidentifier()
        for stem in ("quant_model_weights", *typed, "quant_model_weight", "model"):
            if entry := repository.find(f"{stem}.safetensors") or repository.find(f"{stem}.safetensors.index.json"):
                return open_entry(repository, entry)
        if repository.is_local:
            if entry := _only(repository, "*.safetensors.index.json"):
                return open_entry(repository, entry)
            if files := sorted(repository.folder.glob("*.safetensors")):
                return Checkpoint(repository.folder, read_headers(files))
        raise FileNotFoundError(
            f"'{repository.name}' has msModelSlim's description, but no quant_model_weights.safetensors and no index"
        )

    def _layer(self, checkpoint: Checkpoint, name: str) -> QuantizedWeight | None:
        kind = self._types.get(f"{name}.weight", "FLOAT")
        if kind == "W8A8_MIX":  # it can be run either way, and dynamic scales clip nothing
            for suffix in ("input_scale", "input_offset", "deq_scale", "quant_bias"):
                checkpoint.tensors.pop(f"{name}.{suffix}", None)
        if kind == "W4A8_DYNAMIC":
            return _FourBits(checkpoint, name, self._pairs_rows).weight
        return None if kind == "FLOAT" else (_Static if kind == "W8A8" else _Dynamic)(checkpoint, name).as_weight()


class _Dynamic(Int8Linear):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__(checkpoint, name, is_static=False)
        self._scale = self._take("weight_scale")
        self._take_weight_offset("weight_offset")

    def _read_scales(self, rows: range) -> Tensor:
        return channels(self._scale, rows).float()


class _Static(Int8Linear):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__(checkpoint, name, is_static=True)
        self._input_scale = self._take("input_scale", per_channel=False)
        self._input_offset = self._take("input_offset", INTEGERS_OR_FLOATS, per_channel=False)
        self._deq_scale = self._take("deq_scale", ("I64", *FLOAT_FORMATS))
        self._quant_bias = self._take("quant_bias", ("I32", "I64"))
        self._take_weight_offset("weight_offset")
        self._drop("weight_scale")  # deq_scale includes it

    def _read_scales(self, rows: range) -> Tensor:
        scales = channels(self._deq_scale, rows)
        # As int64 it holds a float32's bits in its low half.
        return scales.int().view(torch.float32) if scales.dtype == torch.int64 else scales.float()

    def read_bias(self, rows: range) -> Tensor:
        """`quant_bias` includes the layer's `bias`, and cancels the input offset over all of a row."""
        return (channels(self._quant_bias, rows).double() * self._read_scales(rows)).float()


class _FourBits(GroupedLinear):
    """W4A8: signed codes, with a scale for each output feature and perhaps a second one for each group."""

    def __init__(self, checkpoint: Checkpoint, name: str, pairs_rows: bool) -> None:
        super().__init__(checkpoint, name)
        self._stored, self._pairs_rows = self._take("weight", ["I8"], (None, None)), pairs_rows
        rows, cols = self._stored.shape[0] * (1 + pairs_rows), self._stored.shape[1]
        shapes: dict[str, Any] = {"": (rows, 1)} | (
            {"_second": (rows, None)} if self._has("weight_scale_second") else {}
        )
        self._factors = [self._take(f"weight_scale{level}", SCALE_FORMATS, shape) for level, shape in shapes.items()]
        self._offsets = [
            self._take(f"weight_offset{level}", INTEGERS_OR_FLOATS, shape)
            for level, shape in shapes.items()
            if self._has(f"weight_offset{level}")
        ]
        if cols % (groups := self._factors[-1].shape[1]):
            raise ValueError(f"{self._factors[-1]} has {groups} groups, which do not divide {cols} input features")
        checkpoint.tensors.pop(f"{name}.scale_bias", None)  # the row sums that an NPU's kernel wants
        self._describe(self._stored, (rows, cols), 4, "F32", cols // groups)

    def _codes(self, rows: range, cols: range) -> Tensor:
        count = 1 + self._pairs_rows
        box = slice(rows.start // count, -(-rows.stop // count)), slice(cols.start, cols.stop)
        data = self._stored.read(box).view(torch.uint8)
        codes = torch.stack([data, data >> 4], 1).flatten(0, 1) if self._pairs_rows else data
        return codes.narrow(0, rows.start % count, len(rows)) & 15 ^ 8

    def _scales(self, rows: range) -> Tensor:
        first, *second = (rows_of(factor, rows).float() for factor in self._factors)
        return first * second[0] if second else first

    def _zeros(self, rows: range) -> Tensor:
        for offset in self._offsets:
            if rows_of(offset, rows).any():
                raise ValueError(f"{offset} is not zero, and flashcomm does not read asymmetric W4A8")
        return torch.full((len(rows), self._group_count), 8, dtype=torch.uint8, device="cpu")


def _only(repository: Repository, pattern: str) -> Path | None:
    files = sorted(repository.folder.glob(pattern))
    if len(files) > 1:
        raise ValueError(f"'{repository.name}' holds {' and '.join(file.name for file in files)}; keep only one")
    return files[0] if files else None

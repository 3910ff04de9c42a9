"""Ascend's msModelSlim: a description that gives each tensor's type, beside the weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashcomm.hf.loading.checkpoint import FLOAT_FORMATS, Checkpoint, open_entry, read_headers
from flashcomm.hf.loading.formats.base import INTEGERS_OR_FLOATS, Format, Int8Linear, setting
from flashcomm.hf.loading.repository import Repository, read_json
from flashcomm.hf.prequantized import channels

_DESCRIPTION = "quant_model_description"
_TYPES = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX")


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

    def _layer(self, checkpoint: Checkpoint, name: str) -> Int8Linear | None:
        kind = self._types.get(f"{name}.weight", "FLOAT")
        if kind == "W8A8_MIX":  # it can be run either way, and dynamic scales clip nothing
            for suffix in ("input_scale", "input_offset", "deq_scale", "quant_bias"):
                checkpoint.tensors.pop(f"{name}.{suffix}", None)
        return None if kind == "FLOAT" else (_Static if kind == "W8A8" else _Dynamic)(checkpoint, name)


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


def _only(repository: Repository, pattern: str) -> Path | None:
    files = sorted(repository.folder.glob(pattern))
    if len(files) > 1:
        raise ValueError(f"'{repository.name}' holds {' and '.join(file.name for file in files)}; keep only one")
    return files[0] if files else None

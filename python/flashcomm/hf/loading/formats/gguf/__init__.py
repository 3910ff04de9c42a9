"""GGUF, llama.cpp's format: one file, or a few parts, with the config, the tokenizer and weights of mixed types."""

from typing import Any

from flashcomm.hf.loading.checkpoint import Checkpoint, StoredTensor
from flashcomm.hf.loading.formats.base import Format, QuantizedWeight
from flashcomm.hf.loading.formats.gguf.config import settings_of
from flashcomm.hf.loading.formats.gguf.file import PACKED, Header
from flashcomm.hf.loading.formats.gguf.tensors import GgufLinear, GgufTensor, tensors_of
from flashcomm.hf.loading.repository import Repository


class Gguf(Format):
    title = "GGUF"

    def __init__(self, repository: Repository, file: str) -> None:
        super().__init__(repository)
        self._header = Header(repository, file)
        self.file, self.settings = self._header.file, settings_of(self._header)
        repository.name = str(self.file)

    def _open_files(self, hf_config: Any) -> Checkpoint:
        tensors: dict[str, StoredTensor] = {}
        for tensor in tensors_of(self._header, hf_config):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{first} and {tensor} both stand for '{tensor.name}'")
        return Checkpoint(self._header.file, tensors, "its metadata")

    def _layer(self, checkpoint: Checkpoint, name: str) -> QuantizedWeight | None:
        weight = checkpoint.tensors[f"{name}.weight"]
        if not isinstance(weight, GgufTensor) or weight.format not in PACKED or len(weight.shape) != 2:
            return None
        return QuantizedWeight(GgufLinear(weight, checkpoint.tensors.get(f"{name}.bias")), weight)

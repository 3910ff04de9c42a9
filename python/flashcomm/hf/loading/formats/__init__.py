"""The formats of quantised checkpoints. A new one is a subclass of `Format`, and an entry here."""

from typing import Any

from flashcomm.hf.loading.formats.base import Format
from flashcomm.hf.loading.formats.compressed_tensors import CompressedTensors
from flashcomm.hf.loading.formats.gptq import GptqOrAwq
from flashcomm.hf.loading.formats.modelslim import ModelSlim
from flashcomm.hf.loading.repository import Repository

__all__ = ["Format", "take_format"]
_FORMATS: list[Any] = [ModelSlim, CompressedTensors, GptqOrAwq]  # GGUF is known by its file, and has no config.json


def take_format(repository: Repository, hf_config: Any) -> Format | None:
    """The checkpoint's format, if we know it; its settings then leave the config, which describes the plain model.

    A scheme of that format which we do not compute is refused here, before any weights are fetched.
    """
    found = next(filter(None, (kind.find(repository, hf_config) for kind in _FORMATS)), None)
    for config in (hf_config, hf_config.get_text_config(decoder=True)) if found else ():
        for name in ("quantization_config", "compression_config", "quantize"):
            vars(config).pop(name, None)
    return found

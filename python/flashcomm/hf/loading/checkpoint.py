"""The tensors in a checkpoint's safetensors files, by their stored names."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashcomm.hf.loading.lazy import Box, LazyTensor
from flashcomm.hf.loading.repository import Repository, read_json

FLOAT_FORMATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}
# A file's mapped pages count as the process's memory until it is closed, so it is reopened after this much.
_BYTES_PER_MAPPING = 12 << 20
_BYTES_PER_FAULT = 64 << 10  # the least that the kernel maps around a read


class _Mapping:
    """The one file that a checkpoint has open."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._opened: Any = None
        self._touched = 0

    def read(self, stored: "StoredTensor", box: Box) -> Tensor:
        if self._file != stored.file or self._touched > _BYTES_PER_MAPPING:
            self._file, self._opened, self._touched = stored.file, _open(stored.file), 0
        if not box:
            return self._opened.get_tensor(stored.name)
        piece: Tensor = self._opened.get_slice(stored.name)[box]
        # Part of a row maps about all of it.
        self._touched += max(piece.nbytes // piece.shape[-1] * stored.shape[-1], _BYTES_PER_FAULT)
        return piece


class StoredTensor(LazyTensor):
    def __init__(self, name: str, file: Path, header: Any, mapping: _Mapping) -> None:
        self.name, self.file, self._mapping = name, file, mapping
        self.shape, self.format = torch.Size(header.get_shape()), header.get_dtype()

    def __str__(self) -> str:
        return f"'{self.name}' in '{self.file}'"

    def read(self, box: Box) -> Tensor:
        return self._mapping.read(self, box)

    def check_is_float(self) -> None:
        if self.format not in FLOAT_FORMATS:
            raise ValueError(f"{self} is already quantised, as {self.format}, which flashcomm does not read")


class Checkpoint(NamedTuple):
    folder: Path  # or a GGUF file
    tensors: dict[str, StoredTensor]
    described_by: str = "config.json"

    @property
    def dtype(self) -> torch.dtype:
        return next(
            (FLOAT_FORMATS[each.format] for each in self.tensors.values() if each.format in FLOAT_FORMATS),
            torch.float32,
        )

    def lacks(self, name: str) -> ValueError:
        return ValueError(f"the checkpoint in '{self.folder}' has no tensor '{name}'")


def open_checkpoint(repository: Repository, hf_config: Any) -> Checkpoint:
    """Downloads the weights if need be, and reads their headers."""
    return open_entry(repository, _entry_file(repository, getattr(hf_config, "transformers_weights", None)))


def open_entry(repository: Repository, entry: Path) -> Checkpoint:
    """`entry` holds all the weights, or is the index of the files that do."""
    if entry.suffix == ".safetensors":
        return Checkpoint(repository.folder, read_headers([entry]))

    index = read_json(entry).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise ValueError(f"'{entry}' is damaged: it has no weight_map from tensors to files")
    files = sorted(set(index.values()))
    repository.fetch(files)
    paths = {file: repository.folder / file for file in files}
    tensors = read_headers(list(paths.values()), {name: paths[file] for name, file in index.items()})
    return Checkpoint(repository.folder, tensors)


def read_headers(files: list[Path], index: dict[str, Path] | None = None) -> dict[str, StoredTensor]:
    """The tensors in `files`. Where several hold one name, `index` says which copy counts."""
    tensors: dict[str, StoredTensor] = {}
    mapping = _Mapping()
    for file in files:
        with _open(file) as opened:
            for name in opened.keys():  # noqa: SIM118
                if name not in tensors or tensors[name].file != (index or {}).get(name):
                    tensors[name] = StoredTensor(name, file, opened.get_slice(name), mapping)
    return tensors


def _entry_file(repository: Repository, named: str | None) -> Path:
    """The file that holds all the weights, or the index of those that do."""
    advice = "load any other format with transformers, and call flashcomm.parallelize"
    if named is None:
        if found := repository.find("model.safetensors") or repository.find("model.safetensors.index.json"):
            return found
        raise FileNotFoundError(
            f"'{repository.name}' has neither model.safetensors nor model.safetensors.index.json; {advice}"
        )
    if not named.endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(f"transformers_weights is '{named}', which is not safetensors; {advice}")
    if Path(os.path.normpath(named)).parts[0] in ("..", "/", "//"):
        raise ValueError(f"transformers_weights is '{named}', but must be a file inside the model's folder")
    return repository.require(named)


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint's file '{file}' is missing")
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"'{file}' is truncated or damaged: {error}") from error

"""The tensors in a checkpoint's safetensors files, by their stored names."""

import itertools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashcomm.hf.loading.disk import fetched
from flashcomm.hf.loading.lazy import Box, LazyTensor, shape_of
from flashcomm.hf.loading.repository import Repository, read_json

FLOAT_FORMATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}
_FORMATS = FLOAT_FORMATS | {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_FORMATS |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_FORMATS |= {f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SMALLEST_VIEW = 256 << 10  # a mapping holds its file open, so smaller pieces, which may be many, are copied


class StoredTensor(LazyTensor):
    """It maps only the rows that are read. safetensors maps the whole file, which fails if memory is smaller."""

    def __init__(self, name: str, file: Path, entry: dict[str, Any], data_start: int) -> None:
        self.name, self.file, self.shape, self.format = name, file, torch.Size(entry["shape"]), entry["dtype"]
        start, stop = entry["data_offsets"]
        self._start = data_start + start
        if start < 0 or (self.format in _FORMATS and stop - start != self.shape.numel() * self._type.itemsize):
            raise ValueError(f"the place of '{name}' does not fit its shape")

    def __str__(self) -> str:
        return f"'{self.name}' in '{self.file}'"

    def read(self, box: Box) -> Tensor:
        rows, row_bytes = box[0] if box else slice(0, 1), self.shape[1:].numel() * self._type.itemsize
        if not (size := (rows.stop - rows.start) * row_bytes):
            return torch.empty(shape_of(box), dtype=self._type, device="cpu")
        data = torch.from_numpy(np.memmap(self.file, np.uint8, "c", self._start + rows.start * row_bytes, size))
        values = data.view(self._type)
        piece = fetched(values.view(-1, *self.shape[1:])[(slice(None), *box[1:])] if box else values[0])
        return piece if piece.nbytes >= _SMALLEST_VIEW and not piece.data_ptr() % piece.itemsize else piece.clone()

    @property
    def _type(self) -> torch.dtype:
        if self.format not in _FORMATS:
            self.check_is_float()
        return _FORMATS[self.format]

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
    for file in files:
        for tensor in _tensors_in(file):
            if (name := tensor.name) not in tensors or tensors[name].file != (index or {}).get(name):
                tensors[name] = tensor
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


def _tensors_in(file: Path) -> list[StoredTensor]:
    """The file begins with the size of its header, which is JSON."""
    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint's file '{file}' is missing")
    try:
        with file.open("rb") as opened:
            if (size := int.from_bytes(opened.read(8), "little")) > _MOST_HEADER_BYTES:
                raise ValueError("it does not begin with a header")
            entries = {name: entry for name, entry in json.loads(opened.read(size)).items() if name != "__metadata__"}
        places = [
            (0, 0),
            *sorted(entry["data_offsets"] for entry in entries.values()),
            (file.stat().st_size - 8 - size,),
        ]
        if any(before[-1] != after[0] for before, after in itertools.pairwise(places)):
            raise ValueError("its tensors do not fill it")
        return [StoredTensor(name, file, entries[name], 8 + size) for name in sorted(entries)]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"'{file}' is truncated or damaged: {error}") from error

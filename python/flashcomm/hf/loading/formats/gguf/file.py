"""A GGUF's header, over all its parts: the metadata, and where each tensor lies."""

import bisect
import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from flashcomm.hf.loading.repository import Repository

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
PACKED = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_MOST_HEADER_BYTES, _MOST_ENTRIES, _MOST_STRINGS = 128 << 20, 1 << 15, 1 << 21
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    name: str
    file: Path
    offset: int
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * size

    def rows(self, first: int, count: int) -> Tensor:
        """Their bytes, counting rows over all the leading dimensions. The file is mapped for as long as they live."""
        shape = count, self.row_bytes
        return torch.from_numpy(np.memmap(self.file, np.uint8, "c", self.offset + first * shape[1], shape))

    def values(self, rows: Tensor) -> Tensor:
        if self.type.name in FLOATS:
            return rows.view(FLOATS[self.type.name])
        return torch.from_numpy(gguf.dequantize(rows.numpy(), self.type))


class Strings:
    """An array of strings, each of which is decoded when it is asked for."""

    def __init__(self, data: Any, starts: list[int]) -> None:
        self._data, self._starts = data, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        return bytes(self._data[self._starts[index] + 8 : self._starts[index + 1]]).decode(errors="replace")

    def indices_of(self, texts: Iterable[str]) -> list[int]:
        """In order. It decodes nothing, which for a vocabulary would take long."""
        first, found = self._starts[0], []
        data = bytes(self._data[first : self._starts[-1]])
        for text in map(str.encode, texts):
            start = first + data.find(_LENGTH.pack(len(text)) + text)
            if self._starts[index := bisect.bisect_left(self._starts, start)] == start:
                found.append(index)
        return sorted(found)


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's reader believes every size, and takes seconds to make an array of each of a vocabulary's tokens."""

    def __init__(self, file: Path) -> None:
        self._file, self._arrays = file, dict[int, Any]()
        super().__init__(file)
        self.metadata = {
            name: self._arrays[field.offset + sum(part.nbytes for part in field.parts[:3])]
            if field.types[0] == gguf.GGUFValueType.ARRAY
            else field.contents()
            for name, field in self.fields.items()
        }

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > min(len(self.data), _MOST_HEADER_BYTES):
            raise ValueError(f"its header runs past the end of the file, or past {_MOST_HEADER_BYTES >> 20} MiB")
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if max(count, self.fields["GGUF.tensor_count"].contents()) > _MOST_ENTRIES:
            raise ValueError(f"its header counts more than {_MOST_ENTRIES} tensors or settings")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_STRINGS or kind == gguf.GGUFValueType.ARRAY:
            raise ValueError(f"its header has an array of {count} values of the type {kind.name}")
        if kind == gguf.GGUFValueType.STRING:
            data, starts = memoryview(self.data)[:_MOST_HEADER_BYTES], [end]
            for _ in range(count):
                starts.append(end := end + 8 + _LENGTH.unpack_from(data, end)[0])
            self._arrays[orig_offs] = Strings(data, starts)
        else:
            values = self._arrays[orig_offs] = self._get(end, self.gguf_scalar_to_np[kind], count)
            end += values.nbytes
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.stored, self.unknown_types = list[Stored](), dict[str, str]()
        known = {kind.value: kind for kind in gguf.GGMLQuantizationType}
        for field in fields:
            sizes, (number,), (offset,) = field.parts[3:]
            if not 1 <= len(sizes) <= 4 or not sizes.all():
                raise ValueError(f"'{field.name}' has an impossible shape")
            if (kind := known.get(number)) is None or kind.name not in (*FLOATS, *PACKED):
                self.unknown_types.setdefault(f"number {number}" if kind is None else kind.name, field.name)
                continue
            stored = Stored(field.name, self._file, int(start_offs) + int(offset), kind, (*sizes.tolist()[::-1],))
            if stored.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                raise ValueError(f"the rows of '{field.name}' are not whole blocks of {kind.name}")
            if stored.offset + math.prod(stored.shape[:-1]) * stored.row_bytes > len(self.data):
                raise ValueError(f"'{field.name}' ends past the end of the file")
            self.stored.append(stored)


def _read(file: Path) -> _Reader:
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"'{file}' is not a GGUF file; for a model in another format, give its folder")
    try:
        reader = _Reader(file)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        cause = "its header runs past the end of the file" if isinstance(error, struct.error | OverflowError) else error
        raise ValueError(f"'{file}' is truncated or damaged: {cause}") from error
    for kind, name in reader.unknown_types.items():
        raise ValueError(
            f"'{file}' has tensors of the type {kind}, such as '{name}', which flashcomm does not read; "
            f"it reads {', '.join([*FLOATS, *PACKED])}"
        )
    return reader


class Header:
    def __init__(self, repository: Repository, file: str) -> None:
        """`file` may be any of the parts. They are downloaded if need be."""
        part = _PART.search(file)
        numbers = range(1, max(int(part[2]), 1) + 1) if part else [1]
        readers = [_read(repository.require(_PART.sub(rf"-{number:05}-of-\2", file))) for number in numbers]
        self.file, self.metadata = readers[0]._file, readers[0].metadata
        self.tensors: dict[str, Stored] = {}
        for number, reader in enumerate(readers):
            said = int(reader.metadata.get("split.no", 0)), int(reader.metadata.get("split.count", 1)) or 1
            if said != (number, len(readers)):
                raise ValueError(
                    f"'{reader._file}' says that it is part {said[0] + 1} of {said[1]}; the parts must lie in one "
                    "folder, under their own names, which end as in -00001-of-00002.gguf"
                )
            for stored in reader.stored:
                if self.tensors.setdefault(stored.name, stored) is not stored:
                    raise ValueError(f"'{stored.file}' is damaged: it has a second '{stored.name}'")

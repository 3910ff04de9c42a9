"""What rank 0 tells the other ranks. One message is sent for each decode step, so they are cheap to pickle."""

import ctypes
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


class Encoder(pickle.Pickler):
    """Tensors and devices arrive as the receiving rank's. A cache arrives as that rank's own part of it."""

    def __init__(self, device: torch.device, number_of: Callable[[Cache], int | None]) -> None:
        """`number_of` gives the number by which all ranks know a cache, or None to send the cache itself."""
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self._device, self._number_of = device, number_of

    def encode(self, *message: Any) -> bytes:
        self.dump(message)
        return self._buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            dense = value.detach().cpu().contiguous()
            data = bytearray((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else None
            return _tensor, (data, str(value.dtype)[6:], tuple(value.shape), value.is_cpu)
        if isinstance(value, Cache) and (number := self._number_of(value)) is not None:
            return _cache, (number,)
        if isinstance(value, torch.device) and value == self._device:
            return _own_device, ()
        return NotImplemented


class Here:
    """What a message may refer to on the rank that receives it. Such a process serves one model."""

    device = torch.device("cpu")
    caches: dict[int, Cache] = {}  # noqa: RUF012


def _tensor(data: bytearray | None, dtype_name: str, shape: tuple[int, ...], is_cpu: bool) -> Tensor:
    dtype = getattr(torch, dtype_name)
    tensor = torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
    return tensor if is_cpu else tensor.to(Here.device)


def _cache(number: int) -> Cache:
    if number not in Here.caches:
        raise RuntimeError("its part of this cache was lost to an earlier error; start a new cache")
    return Here.caches[number]


def _own_device() -> torch.device:
    return Here.device


def caches_in(output: Any) -> list[Cache]:
    """Among the outputs of a forward pass."""
    values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
    return [value for value in values if isinstance(value, Cache)]

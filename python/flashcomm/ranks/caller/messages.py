"""What passes between the caller and the ranks. There is a message each way for every token, so they are cheap.

Tensors and devices arrive as the receiver's. A cache does not travel: each end has its own part, under one key.
"""

import ctypes
import io
import pickle
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache

from flashcomm.ranks.pickling import pickler_class

NOTE = 0  # the number of a message that gets no answer


class End(Protocol):
    device: torch.device

    def refer(self, cache: Cache) -> tuple[Any, ...]:
        """The arguments of the other end's `resolve`."""

    def resolve(self, *reference: Any) -> Cache: ...


_receiver: ContextVar[End] = ContextVar("receiver")


def encode(value: Any, sender: End) -> bytes:
    encoder = _Encoder(buffer := io.BytesIO())
    encoder.sender = sender
    encoder.dump(value)
    return buffer.getvalue()


def decode(data: memoryview, receiver: End) -> Any:
    token = _receiver.set(receiver)
    try:
        return pickle.loads(data)
    finally:
        _receiver.reset(token)


class _Encoder(pickler_class()):  # type: ignore[misc]
    sender: End

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor or value is _cache:
            return NotImplemented
        if type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.is_quantized):
            dense = value.cpu().contiguous()
            data = bytearray((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else None
            return _tensor, (data, str(value.dtype)[6:], tuple(value.shape), value.is_cpu)
        if isinstance(value, Cache):
            return _cache, self.sender.refer(value)
        if isinstance(value, torch.device) and value == self.sender.device:
            return _own_device, ()
        return super().reducer_override(value)


def _tensor(data: bytearray | None, dtype_name: str, shape: tuple[int, ...], is_cpu: bool) -> Tensor:
    dtype = getattr(torch, dtype_name)
    tensor = torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
    return tensor if is_cpu else tensor.to(_own_device())


def _cache(*reference: Any) -> Cache:
    return _receiver.get().resolve(*reference)


def _own_device() -> torch.device:
    return _receiver.get().device

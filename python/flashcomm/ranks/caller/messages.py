"""What passes between the caller and the ranks. There is a message each way for every token, so they are cheap.

Tensors and devices arrive as the receiver's. A cache does not travel: each end has its own part, under one key.
"""

import ctypes
import pickle
import sys
from collections import OrderedDict
from contextvars import ContextVar
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import Cache
from transformers.utils import ModelOutput

from flashcomm.ranks.pickling import pickler_class

NOTE = 0  # the number of a message that gets no answer
_DTYPES = (
    torch.long,
    torch.bfloat16,
    torch.float,
    torch.half,
    torch.double,
    torch.bool,
    torch.int,
    torch.int8,
    torch.uint8,
)
_Memory = ctypes.c_char * sys.maxsize  # one type for all sizes, since making a type is slow


class End(Protocol):
    device: torch.device

    def refer(self, cache: Cache) -> tuple[Any, ...]:
        """The arguments of the other end's `resolve`."""

    def resolve(self, *reference: Any) -> Cache: ...


_receiver: ContextVar[End] = ContextVar("receiver")


def encode(value: Any, sender: End) -> bytes:
    parts: list[Any] = []
    encoder = _Encoder(SimpleNamespace(write=parts.append))
    encoder.sender = sender
    encoder.dump(value)
    return b"".join(parts)


def decode(data: memoryview, receiver: End) -> Any:
    token = _receiver.set(receiver)
    try:
        return pickle.loads(data)
    finally:
        _receiver.reset(token)


class _Encoder(pickler_class()):  # type: ignore[misc]
    """A forward pass empties the CPU's caches, so whatever a message runs is slow: it must run little."""

    sender: End

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor or value is _cache or value is _output:
            return NotImplemented
        if type(value) is Tensor and value.layout is torch.strided and value.dtype in _DTYPES and not value.is_meta:
            is_cpu = value.is_cpu
            dense = value if is_cpu and value.is_contiguous() else value.cpu().contiguous()
            memory = _Memory.from_address(dense.data_ptr())
            memory.owner = dense  # type: ignore[attr-defined]
            data = pickle.PickleBuffer(memoryview(memory)[:size]) if (size := dense.nbytes) else None
            return _tensor, (data, _DTYPES.index(value.dtype), tuple(value.shape), is_cpu)
        if isinstance(value, Cache):
            return _cache, self.sender.refer(value)
        if isinstance(value, ModelOutput) and (kind := type(value)).__module__.startswith("transformers."):
            return _output, (kind.__module__, kind.__name__, vars(value), dict(OrderedDict.items(value)))
        if isinstance(value, RemovableHandle):  # a copy could not remove the hook
            return type(None), ()
        if isinstance(value, torch.device) and value == self.sender.device:
            return _own_device, ()
        return super().reducer_override(value)


def _tensor(data: bytearray | None, dtype_index: int, shape: tuple[int, ...], is_cpu: bool) -> Tensor:
    dtype = _DTYPES[dtype_index]
    tensor = torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
    return tensor if is_cpu else tensor.to(_own_device())


def _output(module: str, name: str, attributes: dict[str, Any], items: dict[str, Any]) -> ModelOutput:
    """Skips the checks of its constructor, which the sender has made."""
    output: Any = OrderedDict.__new__(getattr(sys.modules.get(module) or import_module(module), name))
    vars(output).update(attributes)
    for key, value in items.items():
        OrderedDict.__setitem__(output, key, value)
    return output


def _cache(*reference: Any) -> Cache:
    return _receiver.get().resolve(*reference)


def _own_device() -> torch.device:
    return _receiver.get().device

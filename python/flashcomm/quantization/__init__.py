"""Quantisation schemes. A new one is a subclass of `Scheme` and an entry here.

One that needs no calibration is also a value of `Config.quantization`. `hf/loading/formats` reads stored ones.
"""

from flashcomm.config import Config
from flashcomm.quantization.packed import Packed
from flashcomm.quantization.packed_on_npu import PackedOnNpu
from flashcomm.quantization.scheme import Held, KeepsScales, Scheme, Shard
from flashcomm.quantization.unquantized import Unquantized
from flashcomm.quantization.w8a8 import W8A8Dynamic
from flashcomm.quantization.w8a8_static import W8A8Static

__all__ = [
    "PACKED",
    "UNQUANTIZED",
    "W8A8_DYNAMIC",
    "W8A8_STATIC",
    "Held",
    "KeepsScales",
    "Packed",
    "Scheme",
    "Shard",
    "W8A8Static",
    "packed_on",
    "scheme_of",
]

UNQUANTIZED, W8A8_DYNAMIC, W8A8_STATIC, PACKED = Unquantized(), W8A8Dynamic(), W8A8Static(), Packed()
_SCHEMES: dict[str | None, Scheme] = {None: UNQUANTIZED, "w8a8_dynamic": W8A8_DYNAMIC}
_PACKED_ON_NPU = PackedOnNpu()


def packed_on(device_type: str) -> Packed:
    return _PACKED_ON_NPU if device_type == "npu" else PACKED


def scheme_of(config: Config, device_type: str) -> Scheme:
    return packed_on(device_type) if config.quantization == "int4" else _SCHEMES[config.quantization]

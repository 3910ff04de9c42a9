"""Quantisation schemes. A new one is a subclass of `Scheme`, an entry here, and a value of `Config.quantization`."""

from flashcomm.config import Config
from flashcomm.quantization.scheme import KeepsScales, Scheme, Shard
from flashcomm.quantization.unquantized import Unquantized
from flashcomm.quantization.w8a8 import W8A8Dynamic

__all__ = ["KeepsScales", "Scheme", "Shard", "scheme_of"]

_SCHEMES: dict[str | None, Scheme] = {None: Unquantized(), "w8a8_dynamic": W8A8Dynamic()}


def scheme_of(config: Config) -> Scheme:
    return _SCHEMES[config.quantization]

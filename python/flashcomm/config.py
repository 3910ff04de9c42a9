"""Settings and their environment variables. csrc/common/settings.h parses them."""

import contextlib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from flashcomm._group import constant_when_traced
from flashcomm._native import _C

_SWITCH = ("auto", "on", "off")
_CHOICES = {
    "fc1": _SWITCH,
    "fusion": _SWITCH,
    "comm_mode": ("auto", "aiv", "ai_cpu", "ccu", "none"),
    "quantization": ("w8a8_dynamic", "int4", "none"),
    "wire": ("exact", "int8"),
    "overlap": _SWITCH,
    "graph": ("on", "off"),
}
_BOUNDS = {"fc1_min_tokens": (0, 1 << 62), "align": (1, 1 << 20), "ep_size": (1, 1 << 20)}


@dataclass(frozen=True)
class Config:
    """What layers and models may do. All ranks of a group must use equal configs.

    Text is read as people type it: letter case and spaces are ignored, and `True`, `"1"` and `"yes"` mean `"on"`.

    Attributes:
        fc1: `"on"` shards activations by token whatever their count, `"off"` never, `"auto"` where it should pay.
        fc1_min_tokens: Under `"auto"`, use FC1 for every prefill of this many tokens or more, and for no other.
        fusion: `"on"` fuses matmul and collective wherever the back end can, `"off"` never, `"auto"` where faster.
        comm_mode: For Ascend's fused ops: `"auto"`, `"aiv"`, `"ai_cpu"`, `"ccu"`, or `"none"` for torch_npu's default.
        align: Under FC1, each rank's rows are padded to a multiple of this. By default 16, or 1 on the CPU.
        quantization: `"w8a8_dynamic"` quantises weights for each channel and activations for each token to int8;
            `"int4"` quantises weights to four bits in blocks of 32.
        ep_size: Experts are dealt out to this many sets of ranks, and each is split among the ranks of its set.
        wire: `"int8"` sends partial results quantised, wherever that can gain. It changes results slightly.
        overlap: `"on"` cuts a model's prefill into parts, and sends one while it computes another; `"off"` never does,
            and `"auto"` where it should pay.
        graph: `"on"` makes `generate` capture its decode step as a device graph and replay it, or say why it cannot.
        shares: Each rank's part of the weights, such as `(3, 1)`; or `"even"`; or `"auto"`, which deals a model by
            the CPU ranks' speed and free memory. By default `"auto"` across hosts, and otherwise `"even"`.
    """

    fc1: str = "auto"
    fc1_min_tokens: int | None = None
    fusion: str = "auto"
    comm_mode: str = "auto"
    align: int | None = None
    quantization: str | None = None
    ep_size: int = 1
    wire: str = "exact"
    overlap: str = "auto"
    graph: str = "off"
    shares: Sequence[float] | str | None = None

    def __post_init__(self) -> None:
        for field in _FIELDS:
            object.__setattr__(self, field, _parse(field, str(getattr(self, field)), field))

    @classmethod
    def from_env(cls) -> "Config":
        """The defaults, overridden by `FLASHCOMM_FC1`, `FLASHCOMM_FUSION` and so on: one variable for each field."""
        values = {}
        for field in _FIELDS:
            variable = "FLASHCOMM_" + field.upper()
            if _is_set(text := os.environ.get(variable, "")):
                values[field] = _parse(field, text, variable)
        return cls(**values)


_FIELDS = tuple(Config.__annotations__)


def shared_settings() -> list[tuple[str, str]]:
    """Each field's variable and its clean value, for the ranks of a group to compare at set-up."""
    settings = []
    for field in _FIELDS:
        variable = "FLASHCOMM_" + field.upper()
        text = trim(os.environ.get(variable, "")) or str(getattr(Config, field))
        with contextlib.suppress(ValueError):  # `from_env` reports it
            text = str(_parse(field, text, variable))
        settings.append((variable, text.lower().encode("ascii", "replace").decode()))
    return settings


def config_or_default(config: Config | None) -> Config:
    if config is None:
        return Config.from_env()
    if not isinstance(config, Config):
        raise TypeError(f"config must be a flashcomm.Config or None, not {type(config).__name__}")
    return config


def trim(text: str) -> str:
    """Without the spaces, quotes and byte order marks around it."""
    return _C.trim(_encode(text))


def normalize(text: str) -> str:
    """Trimmed and in lower case, with `"on"` for 1, true and yes, and `"off"` for 0, false and no."""
    return _C.normalize(_encode(text))


def parse_choice(name: str, value: object, choices: Sequence[str]) -> str:
    return choices[_C.parse_choice(name, _encode(value), choices)]


def parse_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    return _C.parse_integer(name, _encode(value), minimum, maximum)


def _encode(value: object) -> bytes:
    """A variable may hold bytes that are not UTF-8."""
    return str(value).encode(errors="backslashreplace")


@constant_when_traced
def _is_set(text: str) -> bool:
    return bool(trim(text))


@constant_when_traced
def _parse(field: str, text: str, name: str) -> Any:
    """The clean form of a field's value. Errors call it `name`."""
    if getattr(Config, field) is None and normalize(text) == "none":
        return None
    if field == "shares":
        return _parse_shares(text, name)
    if field in _CHOICES:
        return parse_choice(name, text, _CHOICES[field])
    return parse_integer(name, text, *_BOUNDS[field])


def _parse_shares(text: str, name: str) -> tuple[int, ...] | str:
    """Numbers become the smallest whole ones in the same proportion."""
    if (word := normalize(text)) in ("auto", "even"):
        return word
    parts = re.split(r"\s*[,:]\s*|\s+", trim(text).strip("()[], "))
    if not all(re.fullmatch(r"\d{0,9}\.?\d{1,20}", part) and float(part) >= 1e-3 for part in parts):
        raise ValueError(f"{name} is '{text}', but must be auto, even, or a number above 0 for each rank, such as 3,1")
    shares = [Fraction(part).limit_denominator(1000) for part in parts]
    scale = Fraction(math.lcm(*(each.denominator for each in shares)), math.gcd(*(each.numerator for each in shares)))
    return tuple(int(share * scale) for share in shares)

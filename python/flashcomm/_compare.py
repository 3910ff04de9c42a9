"""Compares what must be equal on all ranks."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flashcomm import _ops
from flashcomm._group import GroupInfo, current_device

_digest = torch.ops.flashcomm._digest.default
_expect_equal = torch.ops.flashcomm._expect_equal.default
_PLAIN = (Tensor, torch.nn.Parameter)
_SHOWN = 120  # characters of a value in an error


def expect_equal(tp: GroupInfo, device: torch.device, tensors: list[Tensor], note: int = 0) -> None:
    """Has the group compare `tensors` and `note` too: with its next call, or on an accelerator at `compare_calls`."""
    if _compares(tp, device):
        _expect_equal(torch.empty(0, device=device), [each for each in tensors if type(each) in _PLAIN], note, tp.name)


def compare_calls(tp: GroupInfo, device: torch.device) -> None:
    """Collective. Raises on all ranks if their calls so far differ. On the CPU each has been compared already."""
    if device.type != "cpu" and _compares(tp, device):
        _expect_equal(torch.empty(0, device=device), [], 0, tp.name, at_once=True)


def _compares(tp: GroupInfo, device: torch.device) -> bool:
    """An exported program holds only public ops."""
    return tp.size > 1 and device.type != "meta" and not torch.compiler.is_exporting()


def summary(value: Any) -> str:
    """A text that differs where values do. Of an object that is not plain data it gives only the type."""
    if isinstance(value, Tensor):
        checksum = "" if value.is_meta else f" with checksum {_digest(value.detach()) % (1 << 48):012x}"
        return f"{list(value.shape)} of {str(value.dtype).removeprefix('torch.')}{checksum}"
    if value is None or isinstance(value, (bool, int, float, str)):
        return repr(value)
    if isinstance(value, (list, tuple, set)):
        items = [summary(item) for item in value]
        return f"[{', '.join(sorted(items) if isinstance(value, set) else items)}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{summary(key)}: {summary(item)}' for key, item in value.items()))}}}"
    if hasattr(value, "__array__"):
        return summary(value.__array__().tolist())
    return f"a {type(value).__name__}"


def settings_in(config: dict[Any, Any], prefix: str) -> dict[str, Any]:
    """Leaves out where the model was loaded from, and by what."""
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if not str(name).startswith("_") and name not in ("transformers_version", "gguf_file"):
            settings |= (
                settings_in(value, f"{prefix}.{name}") if isinstance(value, dict) else {f"{prefix}.{name}": value}
            )
    return settings


def fingerprint(summaries: Mapping[str, str]) -> Tensor:
    """16 bytes that stand for all of `summaries`."""
    digest = hashlib.blake2b(json.dumps(summaries, sort_keys=True).encode(), digest_size=16).digest()
    return torch.tensor(list(digest), dtype=torch.uint8, device="cpu")


def check_same(summaries: Mapping[str, str], tp: GroupInfo, what: str, advice: str) -> None:
    """Collective. Raises a ValueError on all ranks if they hold different `summaries`."""
    if difference := find_difference(summaries, tp):
        raise ValueError(f"{what} differ between the ranks: {difference}; {advice}")


def find_difference(summaries: Mapping[str, str], tp: GroupInfo) -> str:
    """Collective. The first difference between the ranks' `summaries`, in words; or nothing."""
    prints = _ops.stack_ranks(fingerprint(summaries).to(current_device(tp.device_type)), tp).cpu()
    return "" if bool((prints == prints[0]).all()) else first_difference(summaries, tp)


def first_difference(summaries: Mapping[str, str], tp: GroupInfo) -> str:
    """Collective, for ranks whose `summaries` are known to differ."""
    data = bytearray(json.dumps(summaries).encode())
    mine = torch.frombuffer(data, dtype=torch.uint8).to(current_device(tp.device_type))
    sizes = _ops.stack_ranks(mine.new_tensor(len(data), dtype=torch.long), tp).tolist()
    first, *others = (
        json.loads(bytes(part.tolist())) for part in _ops.join_shards(mine, 0, sizes, tp).cpu().split(sizes)
    )
    rank, theirs = next((rank, theirs) for rank, theirs in enumerate(others, 1) if theirs != first)
    name = next(name for name in first | theirs if first.get(name) != theirs.get(name))
    ours, theirs = (each.get(name, "not given")[:_SHOWN] for each in (first, theirs))
    return f"{name} is {ours} on rank 0, but {theirs} on rank {rank}"

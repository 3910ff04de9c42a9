"""The native ops as the layers call them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashcomm._group import GroupInfo, GroupLike, current_device, group_info
from flashcomm._native import _C

_TEXT_BYTES = 1024

mm_reduce_scatter: Callable[..., Tensor] = torch.ops.flashcomm.mm_reduce_scatter.default
mm_all_reduce: Callable[..., Tensor] = torch.ops.flashcomm.mm_all_reduce.default
all_gather_mm: Callable[..., Tensor] = torch.ops.flashcomm.all_gather_mm.default
reduce_scatter: Callable[..., Tensor] = torch.ops.flashcomm.reduce_scatter.default
all_gather: Callable[..., Tensor] = torch.ops.flashcomm.all_gather.default
all_reduce: Callable[..., Tensor] = torch.ops.flashcomm.all_reduce.default
all_reduce_: Callable[..., None] = torch.ops.flashcomm.all_reduce_.default
all_reduce_norm: Callable[..., tuple[Tensor, Tensor]] = torch.ops.flashcomm.all_reduce_norm.default
mm_all_reduce_norm: Callable[..., tuple[Tensor, Tensor]] = torch.ops.flashcomm.mm_all_reduce_norm.default
add_rms_norm = torch.ops.flashcomm.add_rms_norm.default
local_mm = torch.ops.flashcomm._local_mm.default
quantize = torch.ops.flashcomm._quantize.default
quantize_mm = torch.ops.flashcomm._quantize_mm.default
experts = torch.ops.flashcomm._experts.default
grouped_mm = torch.ops.flashcomm._grouped_mm.default
lay_out_packed = torch.ops.flashcomm._lay_out_packed.default
pack_gguf = torch.ops.flashcomm._pack_gguf.default
pack_codes = torch.ops.flashcomm._pack_codes.default
pack_floats = torch.ops.flashcomm._pack_floats.default
unpack_rows = torch.ops.flashcomm._unpack_rows.default
unpack_codes = torch.ops.flashcomm._unpack_codes.default
weight_quant_mm = torch.ops.flashcomm._weight_quant_mm.default
norm = torch.ops.flashcomm._norm.default
gate = torch.ops.flashcomm._gate.default
rotate = torch.ops.flashcomm._rotate.default


def stack_ranks(x: Tensor, group: GroupInfo) -> Tensor:
    """Every rank's `x`, along a new first dimension."""
    return all_gather(x.unsqueeze(0), group.name, num_tokens=group.size, group_size=group.size)


def share_text(text: str, group: GroupInfo) -> list[str]:
    """The start of every rank's `text`."""
    data = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES)
    mine = torch.tensor(list(data), dtype=torch.uint8, device=current_device(group.device_type))
    return [bytes(row).decode(errors="replace").strip() for row in stack_ranks(mine, group).tolist()]


def gather_together(shards: Sequence[Tensor | None], group: GroupInfo, num_tokens: int) -> list[Any]:
    """`all_gather` of several `[R]` or `[R, n]` tensors of any types, in one collective. A None stays None."""
    present = [shard for shard in shards if shard is not None]
    as_bytes = [_view_rows(shard, torch.int8) for shard in present]
    gathered = all_gather(torch.cat(as_bytes, 1), group.name, num_tokens=num_tokens, group_size=group.size)
    pieces = gathered.split([part.shape[1] for part in as_bytes], 1)
    whole = [_view_rows(p, s.dtype).view(num_tokens, *s.shape[1:]) for p, s in zip(pieces, present, strict=True)]
    return [None if shard is None else whole.pop(0) for shard in shards]


def _view_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row of `x` as elements of `dtype`, in memory that is aligned for them."""
    width = math.prod(x.shape[1:]) * x.element_size() // dtype.itemsize
    dense = x.clone(memory_format=torch.contiguous_format) if dtype.itemsize > x.element_size() else x.contiguous()
    return dense.as_strided([dense.numel()], [1]).view(dtype).view(x.shape[0], width)


def join_shards(x: Tensor, dim: int, sizes: Sequence[int], group: GroupInfo) -> Tensor:
    """Every rank's `x`, joined along `dim`, where rank r's has `sizes[r]` entries."""
    dim %= x.dim()
    if missing := max(sizes) - sizes[group.rank]:
        x = pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, missing])
    shards = stack_ranks(x, group)
    if min(sizes) == max(sizes):  # for a decode step's one row of logits, this copies nothing
        return shards.movedim(0, dim).flatten(dim, dim + 1)
    return torch.cat([shards[rank].narrow(dim, 0, size) for rank, size in enumerate(sizes)], dim)


def warmup(group: GroupLike = None, *, device: torch.device | str | None = None) -> None:
    """Does the set-up that a group's first op would otherwise do. All ranks of the group must call it.

    Call it before capturing a device graph or timing anything. `device` is where the tensors will be; the default is
    the current device of an HCCL or NCCL group, and otherwise the CPU. On an accelerator it also compares the ranks'
    calls so far, captured ones included.
    """
    tp = group_info(group)
    _C.warm_up(tp.name, str(current_device(device or tp.device_type)))

"""Process groups as plain data."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

GroupLike: TypeAlias = dist.ProcessGroup | DeviceMesh | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


class GroupInfo(NamedTuple):
    """A group's name and size, and this process's rank in it. Unlike the group it can be pickled and traced."""

    name: str
    rank: int
    size: int
    device_type: str  # what the group is for: "npu" for HCCL, "cuda" for NCCL, otherwise "cpu"


def group_info(group: GroupLike | GroupInfo) -> GroupInfo:
    if isinstance(group, GroupInfo):
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"the device mesh has {group.ndim} dimensions; pass one of them, such as mesh['tp']")
        group = group.get_group()
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        raise TypeError(f"group must be a ProcessGroup, a 1-D DeviceMesh or None, not {type(group).__name__}")
    return GroupInfo(group.group_name, group.rank(), group.size(), _device_type_of(group.group_name))


def constant_when_traced(function: _Function) -> _Function:
    """What torch.compiler.assume_constant_result does, without the second that importing dynamo costs."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_traced
def _device_type_of(group_name: str) -> str:
    backends = dist.get_backend_config(dist.distributed_c10d._resolve_process_group(group_name))  # type: ignore[arg-type]
    return "npu" if "hccl" in backends else "cuda" if "nccl" in backends else "cpu"


def current_device(device: torch.device | str) -> torch.device:
    """`device`, with the current index if it is an accelerator that names none."""
    device = torch.device(device)
    if device.type in ("cpu", "meta") or device.index is not None:
        return device
    return torch.device(device.type, torch.get_device_module(device).current_device())

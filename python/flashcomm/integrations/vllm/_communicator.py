"""The tensor-parallel group's other collectives, on the CPU."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from flashcomm.integrations.vllm._claim import FLOATS
from flashcomm.integrations.vllm._deferred import as_rows


class Communicator(CpuCommunicator):  # type: ignore[misc]
    """vLLM makes one for each of its groups. All but the tensor-parallel one behave as vLLM's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_tp = self.unique_name.partition(":")[0] == "tp"
        self._group_name = self.device_group.group_name if self._is_tp else None

    def all_reduce(self, input_: Tensor) -> Tensor:
        if not self._is_tp or input_.dtype not in FLOATS:
            return super().all_reduce(input_)
        return torch.ops.flashcomm.all_reduce.default(as_rows(input_), self._group_name).view(input_.shape)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if not self._is_tp or input_.dtype not in FLOATS:
            return super().reduce_scatter(input_, dim)
        parts = input_.movedim(dim, 0)
        if parts.shape[0] % self.world_size:
            raise ValueError(f"reduce_scatter: {self.world_size} ranks cannot share {parts.shape[0]} entries evenly")
        own = torch.ops.flashcomm.reduce_scatter.default(parts[..., None].flatten(1), self._group_name, self.world_size)
        return own.view(own.shape[0], *parts.shape[1:]).movedim(0, dim).contiguous()

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if not self._is_tp:
            return super().all_gather(input_, dim)
        dim %= input_.dim()
        stacked = torch.ops.flashcomm.all_gather.default(input_[None], self._group_name, num_tokens=self.world_size)
        return stacked.movedim(0, dim).flatten(dim, dim + 1)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        if not self._is_tp:
            return super().gather(input_, dst, dim)
        whole = self.all_gather(input_, dim)
        return whole if self.rank_in_group == dst else None

"""The tensor-parallel group's other collectives, on the CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from flashcomm.integrations.vllm import _proof, logger
from flashcomm.integrations.vllm._claim import FLOATS
from flashcomm.integrations.vllm._deferred import as_rows, ops

_COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "gather")


class Communicator(CpuCommunicator):  # type: ignore[misc]
    """vLLM makes one for each of its groups. All but the tensor-parallel one behave as vLLM's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.unique_name.startswith("tp:"):
            return
        self._group_name = self.device_group.group_name
        x = _proof.noise(2 * self.world_size, 16 * self.world_size, like=torch.empty(0), seed=self.rank_in_group)
        for name in _COLLECTIVES:
            theirs, ours = getattr(self, name), getattr(self, f"_{name}")
            calls = partial(theirs, x.clone()), partial(ours, x)
            if why := _proof.is_needed() and _proof.objection(*calls, self.device_group):
                logger.warning("flashcomm left %s: %s", name, why)
            else:
                setattr(self, name, ours)

    def give_way_to_shm(self) -> bool:
        """Hands every collective back if vLLM's own go through shared memory, and says whether they do."""
        has_shm = self.dist_module is not torch.distributed
        for name in _COLLECTIVES * has_shm:
            self.__dict__.pop(name, None)
        return has_shm

    def _all_reduce(self, input_: Tensor) -> Tensor:
        if input_.dtype not in FLOATS:
            return super().all_reduce(input_)
        return ops.all_reduce.default(as_rows(input_), self._group_name).view(input_.shape)

    def _reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if input_.dtype not in FLOATS:
            return super().reduce_scatter(input_, dim)
        parts = input_.movedim(dim, 0)
        if parts.shape[0] % self.world_size:
            raise ValueError(f"reduce_scatter: {self.world_size} ranks cannot share {parts.shape[0]} entries evenly")
        own = ops.reduce_scatter.default(parts[..., None].flatten(1), self._group_name, self.world_size)
        return own.view(own.shape[0], *parts.shape[1:]).movedim(0, dim).contiguous()

    def _all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        stacked = ops.all_gather.default(input_[None], self._group_name, num_tokens=self.world_size)
        return stacked.movedim(0, dim).flatten(dim, dim + 1)

    def _gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        whole = self._all_gather(input_, dim)
        return whole if self.rank_in_group == dst else None

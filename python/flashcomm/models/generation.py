"""Keeps the ranks of a `generate` call in step. Their logits are equal already; their dice and clocks are not."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from flashcomm import _ops
from flashcomm._group import GroupInfo


def keep_in_step(model: Any, tp: GroupInfo) -> None:
    model.generate = partial(_generate, model, tp)
    model._get_stopping_criteria = partial(_stopping_criteria, model, tp)
    model._get_static_cache_init_shape = _unknown_cache_shape


def _generate(model: Any, tp: GroupInfo, *args: Any, **kwargs: Any) -> Any:
    with _random_state_of_rank_0(tp, model.device):
        return type(model).generate(model, *args, **kwargs)


@contextmanager
def _random_state_of_rank_0(tp: GroupInfo, device: torch.device) -> Iterator[None]:
    """Ranks that were seeded like rank 0 stay like it; the others get their own state back afterwards."""
    if device.type == "cpu":
        own, set_state = torch.get_rng_state(), torch.set_rng_state
    else:
        module = torch.get_device_module(device)
        own, set_state = module.get_rng_state(device), partial(module.set_rng_state, device=device)
    shared = _ops.stack_ranks(own.to(device), tp).cpu()[0].clone()
    set_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            set_state(own)


class _Together(StoppingCriteriaList):
    """Stops a sequence on all ranks as soon as it stops on one, as it may under `max_time` or a caller's criterion."""

    tp: GroupInfo

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        # A logits processor may roll dice of its own, and unlike CPUs round a softmax differently: rank 0 decides.
        if input_ids.shape[1] > 0:
            input_ids[:, -1] = _ops.stack_ranks(input_ids[:, -1], self.tp)[0]
        return _ops.stack_ranks(super().__call__(input_ids, scores, **kwargs), self.tp).any(0)


def _stopping_criteria(model: Any, tp: GroupInfo, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
    criteria = _Together(type(model)._get_stopping_criteria(model, *args, **kwargs))
    criteria.tp = tp
    return criteria


def _unknown_cache_shape() -> None:
    """The config counts all ranks' KV heads, so a static cache must take its shape from the first keys it is given."""

"""Keeps the ranks of a `generate` call in step. Their logits are equal already; their RNG states and clocks are not."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.models.graphs.generate import generate_with_graph


def keep_in_step(model: Any, tp: GroupInfo) -> None:
    model._flashcomm_lockstep = _Lockstep(type(model), tp)
    model._get_static_cache_init_shape = _unknown_cache_shape


class _Lockstep:
    """Marks a parallelized model for the wrappers on its class, which leave other instances as they are.

    The model must keep its class, so it gets no subclass; and a method stored on the model would be a reference cycle.
    """

    def __init__(self, kind: type, tp: GroupInfo) -> None:
        self.kind, self.tp = kind, tp
        _wrap_methods(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lockstep, (self.kind, self.tp)


@functools.cache
def _wrap_methods(kind: Any) -> None:
    def wrap(name: str, wrapper: Any) -> None:
        own = vars(kind).get(name)

        @functools.wraps(getattr(kind, name))
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            original = getattr(super(kind, model), name) if own is None else partial(own, model)
            lockstep = vars(model).get("_flashcomm_lockstep")
            if lockstep is None or lockstep.kind is not kind:
                return original(*args, **kwargs)
            return wrapper(partial(original, *args, **kwargs), model, lockstep.tp)

        setattr(kind, name, method)

    wrap("generate", _generate)
    wrap("_get_stopping_criteria", _stopping_criteria)


def _generate(original: Any, model: Any, tp: GroupInfo) -> Any:
    with _rng_state_of_rank_0(tp, model.device):
        return generate_with_graph(original, model, tp)


@contextmanager
def _rng_state_of_rank_0(tp: GroupInfo, device: torch.device) -> Iterator[None]:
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


class _SharedCriteria(StoppingCriteriaList):
    """Gives all ranks rank 0's tokens, and stops a sequence on all as soon as it stops on one.

    A logits processor may draw random numbers of its own, and unlike CPUs round a softmax differently, so the tokens
    can differ. Stopping can differ under `max_time` or a caller's criterion. One exchange settles both, unless
    the tokens do differ: then the ranks judge rank 0's, and exchange again. An accelerator always exchanges twice,
    because to learn whether they differ the host would have to wait for it.
    """

    tp: GroupInfo

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        if input_ids.shape[1] > 0 and not input_ids.is_cpu:
            input_ids[:, -1] = _ops.stack_ranks(input_ids[:, -1], self.tp)[0]
        stop = super().__call__(input_ids, scores, **kwargs)
        if input_ids.shape[1] == 0 or not input_ids.is_cpu:
            return _ops.stack_ranks(stop, self.tp).any(0)
        tokens, stops = _ops.stack_ranks(torch.stack((input_ids[:, -1], stop)), self.tp).unbind(1)
        if bool((tokens == tokens[0]).all()):
            return stops.any(0)
        if not torch.equal(input_ids[:, -1], tokens[0]):
            input_ids[:, -1] = tokens[0]
            stop = super().__call__(input_ids, scores, **kwargs)
        return _ops.stack_ranks(stop, self.tp).any(0)


def _stopping_criteria(original: Any, model: Any, tp: GroupInfo) -> StoppingCriteriaList:
    criteria = _SharedCriteria(original())
    criteria.tp = tp
    return criteria


def _unknown_cache_shape() -> None:
    """The config counts all ranks' KV heads, so a static cache must take its shape from the first keys it is given."""

"""A step of continuous batching, as each rank runs it. A sequence has a number, and an ordinary cache."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from flashcomm import _ops
from flashcomm.hf.lockstep import run_fed_step, turn
from flashcomm.hf.report import decoder_in
from flashcomm.ranks import capacity

_FOR_CACHES = 0.5  # of the free memory


class Step(NamedTuple):
    """Plain data. Its parts are done in this order, and it returns the last logits of each sequence that is fed."""

    dropped: Sequence[int] = ()
    copied: Sequence[Sequence[int]] = ()  # a new sequence, and the one that it is a copy of
    cropped: Sequence[Sequence[int]] = ()  # a sequence, and how many of its tokens go
    fed: Sequence[tuple[int, int, list[int]]] = ()  # a sequence, its length, and its next tokens
    is_apart: bool = False  # no two sequences may share a pass
    asks_limits: bool = False  # it returns the fields of `Limits` instead


class Limits(NamedTuple):
    tokens: int  # that every rank has room to cache
    state: int  # what a sequence takes beside its tokens, as a number of those
    croppable: int  # a cache of fewer tokens can be cropped
    takes_chunks: bool  # whether a cache can be continued by several tokens at once


@torch.no_grad()
def run_step(model: Any, step: Step) -> Any:
    caches: dict[int, dict[str, Any]] = vars(model).setdefault("_flashcomm_caches", {})  # each as a keyword
    for number in step.dropped:
        caches.pop(number, None)
    if step.asks_limits:
        return list(_limits(model))
    for number, source in step.copied:
        caches[number] = copy.deepcopy(caches[source])
    for number, count in step.cropped:
        _only(caches[number]).crop(-count)
    if not step.fed:
        return None

    decoder = decoder_in(model)
    decoding = [each for each in step.fed if each[1] > 0 and len(each[2]) == 1]
    own = [_only(caches[number]) for number, _, _ in decoding]
    rows: dict[int, Tensor] = {}
    if decoding and not step.is_apart and decoder.shares_steps(own):
        numbers, lengths, tokens = zip(*decoding, strict=True)
        inputs = {"input_ids": torch.tensor(tokens), "position_ids": torch.tensor(lengths)[:, None], "use_cache": False}
        with turn(decoder._pass.tp):
            try:
                decoder._pass.caches = own
                logits = _forward(model, inputs).logits[:, -1]
            finally:
                decoder._pass.caches = ()
        if len(decoding) == len(step.fed):
            return logits
        rows = dict(zip(numbers, logits, strict=True))
    for number, _, ids in step.fed:
        if number not in rows:
            rows[number], caches[number] = _continue(model, ids, caches.get(number, {}))
    return torch.stack([rows[number] for number, _, _ in step.fed])


def _continue(model: Any, ids: list[int], cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    inputs = {"input_ids": torch.tensor([ids], device=model.device), "use_cache": True, **cache}
    out = _forward(model, inputs | ({"logits_to_keep": 1} if model._supports_logits_to_keep() else {}))
    if not (
        cache := {name: value for name, value in out.items() if name in ("cache", "past_key_values", "cache_params")}
    ):
        raise ValueError(f"this {type(model).__name__} keeps no cache, so it cannot be batched; use generate")
    return out.logits[0, -1], cache


def _forward(model: Any, inputs: dict[str, Any]) -> Any:
    return run_fed_step(decoder_in(model)._pass.tp, inputs["input_ids"].device, model, inputs | {"return_dict": True})


def _only(cache: dict[str, Any]) -> Any:
    return next(iter(cache.values()))


def _limits(model: Any) -> Limits:
    """Collective. It looks at the cache of one token."""
    decoder, device = decoder_in(model), model.device
    layers = getattr(_only(_continue(model, [0], {})[1]), "layers", [None])
    sizes = [0, 0]
    for layer in layers:
        for index, names in enumerate([("keys", "values"), ("conv_states", "recurrent_states")]):
            held = tree_leaves([getattr(layer, name, None) for name in names])
            sizes[index] += sum(each.nbytes for each in held if isinstance(each, Tensor))
    free, pool = (
        capacity.room()[:2]
        if device.type == "cpu"
        else (torch.get_device_module(device).mem_get_info()[0], -1 - decoder._pass.tp.rank)
    )
    mine = torch.tensor([free, pool, max(sizes[0], 1), sizes[1]], device=device)
    ranks = _ops.stack_ranks(mine, decoder._pass.tp).tolist()
    tokens = min(free // sum(each[2] for each in ranks if each[1] == pool) for free, pool, _, _ in ranks)
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    croppable = min(getattr(layer, "sliding_window", sys.maxsize) for layer in layers) if is_plain else 0
    state = max(state // token for _, _, token, state in ranks)
    return Limits(int(_FOR_CACHES * tokens), state, croppable, is_plain or decoder._report.is_native)

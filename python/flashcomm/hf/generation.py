"""Keeps the ranks of a `generate` call in step. Their logits are equal already; their RNG states and clocks are not."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList

from flashcomm import _ops
from flashcomm._compare import fingerprint, first_difference, settings_in, summary
from flashcomm._group import GroupInfo
from flashcomm.hf.graphs.generate import generate_with_graph
from flashcomm.hf.lockstep import (
    GenerateCall,
    cached_tokens,
    check_batched,
    history,
    note_history,
    running_request,
    turn,
)
from flashcomm.hf.mixins import intercept
from flashcomm.hf.report import decoder_in

# The parameters of `generate` that may be given by position.
_POSITIONAL = ["inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"]
_POSITIONAL += ["synced_gpus", "assistant_model", "streamer", "negative_prompt_ids", "negative_prompt_attention_mask"]
# What may differ between ranks, since each step settles the tokens and when to stop.
_EACH_RANKS_OWN = {"streamer", "stopping_criteria", "max_time", "tokenizer", "transformers_version"}
_PROCESSORS = {"logits_processor", "prefix_allowed_tokens_fn"}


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
    def in_step(wrapper: Any, model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        lockstep = vars(model).get("_flashcomm_lockstep")
        if lockstep is None or lockstep.kind is not kind:
            return original(*args, **kwargs)
        return wrapper(partial(original, *args, **kwargs), model, lockstep.tp)

    intercept(kind, "generate", partial(in_step, _generate))
    intercept(kind, "_get_stopping_criteria", partial(in_step, _stopping_criteria))
    intercept(kind, "_get_logits_processor", partial(in_step, _logits_processor))


def _generate(original: "partial[Any]", model: Any, tp: GroupInfo) -> Any:
    with turn(tp):
        if running_request(tp) is not None:  # an assistant's draft
            return generate_with_graph(original, model, tp)
        request = GenerateCall(tp, model.device)
        with request.running(), _same_start(request, partial(_summarize, model, original, tp)):
            streamer = original.keywords.get("streamer")
            if streamer is not None and not request.can_interrupt_peers:
                original = partial(original, streamer=_HoldingStreamer(streamer, request))
            cache = next((each for each in original.keywords.values() if isinstance(each, Cache)), None)
            before, out = history(cache, tp, model.device), generate_with_graph(original, model, tp)
            inputs = [getattr(out, "sequences", out), *map(original.keywords.get, ("inputs_embeds", "attention_mask"))]
            results = out.values() if isinstance(out, dict) else ()
            note_history(before, [each for each in inputs if isinstance(each, torch.Tensor)], [cache, *results], tp)
            return out


def _summarize(model: Any, call: "partial[Any]", tp: GroupInfo) -> dict[str, str]:
    """The inputs and the options of a call, whether they are given or come from a generation config."""
    given = dict(zip(_POSITIONAL, call.args, strict=False)) | call.keywords
    if given.get("inputs") is not None:
        given[model.main_input_name] = given.pop("inputs")
    check_batched(given.get("input_ids"))
    options: dict[str, Any] = {}
    for config in (model.generation_config, given.pop("generation_config", None)):
        options |= {name: value for name, value in vars(config).items() if value is not None} if config else {}
    options |= given | {"the weight of the norms": decoder_in(model).norm_weights()}
    options |= settings_in(vars(decoder_in(model).config), "config")
    caches = {name: value for name, value in given.items() if isinstance(value, Cache)}
    options |= {f"the history of {name}": history(cache, tp, model.device) for name, cache in caches.items()}
    # Rank 0's token replaces the others', but its choice of beams or of draft tokens does not.
    is_one_token_a_step = (options.get("num_beams") or 1) == 1 and not any(
        options.get(name) is not None
        for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
    )
    ignored = _EACH_RANKS_OWN | _PROCESSORS if is_one_token_a_step else _EACH_RANKS_OWN
    return {
        name: f"a cache of {int(cached_tokens(value))} tokens" if isinstance(value, Cache) else summary(value)
        for name, value in options.items()
        if value is not None and name not in ignored and not name.startswith("_")
    }


@contextmanager
def _same_start(request: GenerateCall, summarize: Callable[[], dict[str, str]]) -> Iterator[None]:
    """One exchange compares the ranks' arguments, and gives them all rank 0's RNG state.

    Ranks that were seeded like rank 0 stay like it; the others get their own state back afterwards.
    """
    tp, device = request.tp, request.device
    if device.type == "cpu":
        own, set_state = torch.get_rng_state(), torch.set_rng_state
    else:
        module = torch.get_device_module(device)
        own, set_state = module.get_rng_state(device), partial(module.set_rng_state, device=device)
    summaries = request.attempt(summarize) or {}
    mine = own.new_tensor([request.held is not None]), fingerprint(summaries), own
    failed, prints, states = _ops.stack_ranks(torch.cat(mine).to(device), tp).cpu().split([*map(len, mine)], 1)
    if failed.any():
        request.raise_held()
    if not (prints == prints[0]).all():
        difference = first_difference(summaries, tp)
        request.raise_together(
            ValueError(f"the arguments of generate differ between the ranks: {difference}; all must pass the same")
        )
    shared = states[0].clone()
    try:
        set_state(shared)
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

    request: GenerateCall

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        judge = partial(self._judge, input_ids, scores, kwargs)
        if input_ids.shape[1] == 0:
            return self._of_all_ranks(judge()).any(0)
        last = input_ids[:, -1]
        if self.request.device.type != "cpu":
            last.copy_(self._of_all_ranks(last)[0])
            return self._of_all_ranks(judge()).any(0)
        stop = judge()
        verdicts = self._of_all_ranks(torch.stack((last, stop)))
        first, *others = verdicts.tolist()
        if all(other == first for other in others):
            return stop
        tokens, stops = verdicts.unbind(1)
        if bool((tokens == tokens[0]).all()):
            return stops.any(0)
        if not torch.equal(last, tokens[0]):
            last.copy_(tokens[0])
            stop = judge()
        return self._of_all_ranks(stop).any(0)

    def _judge(self, input_ids: Tensor, scores: Any, kwargs: dict[str, Any]) -> Tensor:
        """A rank that holds an error stops every sequence, which brings all ranks to the end of the request."""
        stop = self.request.attempt(super().__call__, input_ids, scores, **kwargs)
        return input_ids.new_ones(len(input_ids), dtype=torch.bool) if stop is None else stop

    def _of_all_ranks(self, x: Tensor) -> Tensor:
        return _ops.stack_ranks(x.to(self.request.device), self.request.tp).to(x.device)


def _stopping_criteria(original: Any, model: Any, tp: GroupInfo) -> StoppingCriteriaList:
    if (request := running_request(tp)) is None:
        raise RuntimeError("a parallelized model must generate through its own generate method, which keeps it in step")
    criteria = _SharedCriteria(original())
    criteria.request = request
    return criteria


class _HoldingProcessors(LogitsProcessorList):
    request: GenerateCall

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        processed = self.request.attempt(super().__call__, input_ids, scores, **kwargs)
        return torch.zeros_like(scores) if processed is None else processed


def _logits_processor(original: Any, model: Any, tp: GroupInfo) -> LogitsProcessorList:
    request = running_request(tp)
    if request is None or request.can_interrupt_peers:
        return original()
    processors = _HoldingProcessors(original())
    processors.request = request
    return processors


class _HoldingStreamer:
    def __init__(self, streamer: Any, request: GenerateCall) -> None:
        self.put = partial(request.attempt, streamer.put)
        self.end = partial(request.attempt, streamer.end)


def _unknown_cache_shape() -> None:
    """The config counts all ranks' KV heads, so a static cache must take its shape from the first keys it is given."""

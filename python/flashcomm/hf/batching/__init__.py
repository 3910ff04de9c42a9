"""transformers' continuous batching on a sharded model.

Its manager and scheduler run in one process: the caller, or else rank 0. That turns each batch into a step
(`sequences`), which every rank runs over ordinary caches, one for each sequence (`steps`).
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from flashcomm._compare import check_same, summary
from flashcomm._faults import describe
from flashcomm.hf.batching.steps import Step, run_step
from flashcomm.hf.mixins import intercept
from flashcomm.hf.report import decoder_in, find_decoder
from flashcomm.ranks.lead import Follower, Leader

_CACHED = "_cached_continuous_batching_manager"


class LeadSteps:
    """Runs a step on rank 0, and has the other ranks, which are in `follow_steps`, run it too."""

    def __init__(self, model: Any) -> None:
        self._model, self._leader = model, Leader(decoder_in(model)._pass.tp)
        self._error: BaseException | None = None

    def __call__(self, step: Step) -> Any:
        with self._leader.lock:
            try:
                self._leader.send({"step": step})
                return run_step(self._model, step)
            except BaseException as error:
                self._error = self._error or error
                raise

    def end(self, result: Any = None) -> None:
        """Raises the error of a step that failed, as the other ranks have."""
        with self._leader.lock:
            if self._error:
                raise self._error
            self._leader.end(result)


def follow_steps(model: Any) -> Any:
    """Returns what rank 0 ends with."""
    follower = Follower(decoder_in(model)._pass.tp)
    for message in follower:
        run_step(model, Step(*message["step"]))
    return follower.result


def caller_steps(model: Any) -> Callable[[Step], Any] | None:
    """How a model that has no launcher runs a step; None for any other."""
    steps = getattr(vars(model).get("_flashcomm_ranks"), "batch_steps", None)
    return steps and steps()


@functools.cache
def offer_batching(kind: Any) -> None:
    """On the class, whose other instances stay as they are."""
    for name, wrapper in {"init_continuous_batching": _init, "generate_batch": _generate_batch}.items():
        if hasattr(kind, name):
            intercept(kind, name, wrapper)


def _init(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    steps = caller_steps(model) or vars(model).get("_flashcomm_lead")
    if not steps and (decoder := find_decoder(model)):
        if decoder._pass.tp.size > 1:
            raise RuntimeError(
                "a manager runs in one process, and this is one of several ranks: call generate_batch on all of them, "
                "or load the model with tp= and no launcher"
            )
        steps = functools.partial(run_step, model)
    if not steps:
        return own(*args, **kwargs)
    return vars(model).get(_CACHED) or _new_manager(model, steps, *args, **kwargs)


def _new_manager(
    model: Any,
    steps: Callable[[Step], Any],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    from flashcomm.hf.batching.manager import Manager

    settings = copy.deepcopy(generation_config or model.generation_config)
    batching = continuous_batching_config or getattr(settings, "continuous_batching_config", None)
    return Manager(model, steps, settings, batching, workload_hints)


def _generate_batch(model: Any, own: Callable[..., Any], /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a launcher, rank 0's options count, and all ranks get its results."""
    if not (decoder := find_decoder(model)) or (tp := decoder._pass.tp).size == 1:
        return own(inputs, *args, **kwargs)
    from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

    check_same({"inputs": summary(inputs)}, tp, "the arguments of generate_batch", "all must pass the same")
    if tp.rank > 0:
        if isinstance(results := follow_steps(model), str):
            raise RuntimeError(f"flashcomm: rank 0 failed in generate_batch: {results}")
        fields = (
            each | {"status": RequestStatus(each["status"]), "lifespan": (*each["lifespan"],)} for each in results
        )
        return {each["request_id"]: GenerationOutput(**each) for each in fields}
    steps = vars(model)["_flashcomm_lead"] = LeadSteps(model)
    try:
        results = own(inputs, *args, **kwargs)
    except BaseException as error:
        steps.end(describe(error))
        raise
    finally:
        del vars(model)["_flashcomm_lead"]
        vars(model).pop(_CACHED, None)  # the other ranks stop following it
    steps.end([dataclasses.asdict(each) for each in results.values()])
    return results

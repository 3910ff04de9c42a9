"""Real vLLM engines on a few ranks.

Importing vLLM takes longer than starting a small engine, so the ranks fork from a process that has imported it, and run
one engine after another through vLLM's executor for external launchers. vLLM loads the plug-in after the fork.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from ranks import World

_LONG = [(100 + 7 * position) % 500 for position in range(83)]
# Each arrives this many steps after the one before. The last finds the start of the first in the cache.
PROMPTS, ARRIVAL_STEPS = [_LONG, [464, 313, 286, 488, 318, 11, 250, 7, 33], [*_LONG[:70], 5, 6, 7]], 4
NEW_TOKENS = 8
MIN_TOKENS = 10
SETTINGS = {
    "tensor_parallel_size": 2,
    "dtype": "float32",  # in 16 bits the order of a sum can decide between two close logits
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 37,
    "max_num_seqs": 4,
    "block_size": 32,
    "num_gpu_blocks_override": 32,
    "skip_tokenizer_init": True,
}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "flashcomm",
        "pytest",
        "vllm.entrypoints.llm",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
        "vllm.model_executor.models.qwen3",
    ]
)
_running = []  # a rank's latest engine


class Run(NamedTuple):
    """What one rank saw."""

    tokens: list[list[int]]
    logprobs: list[float]  # of the first two prompts, and then of the new tokens
    steps: list[list[int]]  # how many tokens of each request each step had
    cached: list[int]  # how many tokens of each prompt came from the prefix cache
    ops: Counter
    log: list[str]
    replayed: bool  # a graph came from the compile cache

    def count_steps(self, min_tokens=MIN_TOKENS):
        """How many steps had that many tokens or more, and how many had fewer."""
        long = sum(sum(step) >= min_tokens for step in self.steps)
        return long, len(self.steps) - long


def fresh_ranks(switch, size=2, hosts="", zen=(), **variables):
    """Processes in which vLLM has yet to load its plug-ins. A `switch` of None leaves FLASHCOMM_VLLM unset.

    Whatever the CPU, the plug-in takes it for one of AMD's on the ranks in `zen`, and on no other.
    """
    return World(size, before_init=functools.partial(_prepare, switch, zen, variables), context=_CONTEXT, hosts=hosts)


def _prepare(switch, zen, variables, rank):
    os.environ.pop("FLASHCOMM_VLLM", None)
    if switch is not None:
        os.environ["FLASHCOMM_VLLM"] = switch
    if switch == "1":
        from flashcomm._native import _C

        _C.panels_match_aten = lambda: rank in zen
    os.environ.update({name: str(value) for name, value in variables.items()}, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    if os.environ["GLOO_SOCKET_IFNAME"] == "eth0":  # on a host of its own
        os.environ["VLLM_HOST_IP"] = f"10.77.0.{rank + 1}"
    # vLLM's full collections are most of the time that a small engine takes to start.
    gc.collect = gc.unfreeze = lambda *_: 0
    torch.compiler.load_compiled_function = functools.partial(_load_graph, torch.compiler.load_compiled_function)


def _load_graph(load, *args, **kwargs):
    """On the CPU, vLLM 0.32 drops each cached graph for want of this method, which would hide a wrong cache key."""
    graph = load(*args, **kwargs)
    graph._artifacts.compiled_fn.finalize_loading = lambda _: None
    return graph


def start(model, **settings):
    from vllm import LLM
    from vllm.distributed import parallel_state
    from vllm.model_executor.models import registry
    from vllm.v1.engine import core
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    registry._run_in_subprocess = lambda inspect: inspect()  # vLLM would start a process to inspect each model
    # The ranks have met already, so the address only names vLLM's own shared memory. Where the names differ it uses
    # gloo, so these tests take one route on every CPU.
    rank = dist.get_rank()
    ExecutorWithExternalLauncher._distributed_args = lambda _: (f"file:///rank{rank}", rank, rank)

    core.cleanup_dist_env_and_memory = lambda: None  # an engine that ends leaves the process groups for the next
    _running.clear()
    if parallel_state._EP is None and "experts" in (model / "config.json").read_text():
        parallel_state.destroy_model_parallel()  # those of a dense model, which has no group for experts
    _running.append(LLM(str(model), distributed_executor_backend="external_launcher", seed=0, **SETTINGS | settings))
    return _running[0]


def unseen_release():
    return mock.patch("vllm.__version__", "0.99.0")


def start_eager(model):
    start(model)


def generate(model, adapter=None, **settings):
    from vllm.compilation.counter import compilation_counter
    from vllm.lora.request import LoRARequest

    loaded = compilation_counter.num_aot_artifacts_loaded
    with plugin_log() as log:
        llm = start(model, enable_lora=adapter is not None, **settings)
    run = serve_prompts(llm, adapter and LoRARequest("adapter", 1, str(adapter)))
    return run._replace(log=log, replayed=compilation_counter.num_aot_artifacts_loaded > loaded)


def serve_prompts(llm, lora=None, scored_prompts=2):
    """Greedy tokens; but in 16 bits the tokens are given, so that all runs score the same text."""
    from vllm import SamplingParams

    engine, steps, outputs = llm.llm_engine, [], {}
    scheduler = engine.engine_core.engine_core.scheduler
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False, "logprobs": 0}

    def schedule(*args, schedule=scheduler.schedule, **kwargs):
        plan = schedule(*args, **kwargs)
        steps.extend([list(plan.num_scheduled_tokens.values())] if plan.num_scheduled_tokens else [])
        return plan

    def step():
        outputs.update({int(output.request_id): output for output in engine.step()})

    with collectives() as ops, mock.patch.object(scheduler, "schedule", schedule):
        for index, prompt in enumerate(PROMPTS):
            sampling = SamplingParams(
                prompt_logprobs=0 if index < scored_prompts else None,  # a request for them passes the prefix cache by
                allowed_token_ids=None if engine.model_config.dtype == torch.float32 else [20 + index],
                **greedy,
            )
            engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, sampling, lora_request=lora)
            for _ in range(ARRIVAL_STEPS):
                step()
        while engine.has_unfinished_requests():
            step()

    done = [outputs[index] for index in range(len(PROMPTS))]
    scored = [position for out in done for position in (out.prompt_logprobs or [])[1:]]
    scored += [position for out in done for position in out.outputs[0].logprobs]
    logprobs = [entry.logprob for position in scored for entry in position.values()]
    tokens, cached = [list(out.outputs[0].token_ids) for out in done], [out.num_cached_tokens for out in done]
    return Run(tokens, logprobs, steps, cached, Counter(ops), [], False)


def own_ops(run, stock):
    """The collectives of the decoder's layers. Each step also sums the embedding, and gathers logits as stock does."""
    outside = {"all_reduce": len(run.steps), "all_gather": stock.ops["c10d::_allgather_base_"]}
    ops = Counter({name.removeprefix("flashcomm::"): count for name, count in run.ops.items()})
    ops.subtract(outside)
    return {name: count for name, count in ops.items() if count}


def assert_same(runs, stock, tolerance=1e-4):
    """Each rank's run gave what stock vLLM gave, and none used gloo."""
    assert not [name for name in stock.ops if name.startswith("flashcomm")]
    assert stock.log == []
    for run in runs:
        assert run.tokens == stock.tokens
        assert run.steps == stock.steps
        torch.testing.assert_close(run.logprobs, stock.logprobs, atol=tolerance, rtol=0)
        assert not [name for name in run.ops if name.startswith("c10d")]


@contextlib.contextmanager
def collectives():
    """Yields a list that ends up with the collectives that the profiler saw, flashcomm's and gloo's, in order."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    seen = [event.name() for event in events if event.name().startswith(("flashcomm::", "c10d::"))]
    names += [name for name in seen if not name.startswith("flashcomm::_")]


@contextlib.contextmanager
def plugin_log():
    """Yields a list of what the plug-in logs. It listens with a filter, because vLLM clears handlers as it starts."""
    lines, logger = [], logging.getLogger("vllm.flashcomm")

    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)
    try:
        yield lines
    finally:
        logger.removeFilter(note)

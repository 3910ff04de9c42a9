"""Real vLLM engines on two ranks.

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

import torch
import torch.distributed as dist

from ranks import World

GPT2 = "openai-community/gpt2"
PROMPTS = [[464, 313, 286, 488, 318], [11, 250, 7], list(range(100, 180))]
NEW_TOKENS = 16
SETTINGS = {
    "tensor_parallel_size": 2,
    "dtype": "float32",  # in 16 bits the order of a sum can decide between two close logits
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 8,
    "skip_tokenizer_init": True,
}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["flashcomm", "pytest", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])
_running = []  # a rank's latest engine


class Run(NamedTuple):
    """What one rank saw."""

    tokens: list[list[int]]
    ops: Counter
    log: list[str]
    replayed: bool  # a graph came from the compile cache


def fresh_ranks(switch, size=2):
    """Processes in which vLLM has yet to load its plug-ins. A `switch` of None leaves FLASHCOMM_VLLM unset."""
    return World(size, before_init=functools.partial(_prepare, switch), context=_CONTEXT)


def _prepare(switch, rank):
    os.environ.pop("FLASHCOMM_VLLM", None)
    if switch is not None:
        os.environ["FLASHCOMM_VLLM"] = switch
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # vLLM's full collections are most of the time that a small engine takes to start.
    gc.collect = gc.unfreeze = lambda *_: 0
    torch.compiler.load_compiled_function = functools.partial(_load_graph, torch.compiler.load_compiled_function)


def _load_graph(load, *args, **kwargs):
    """On the CPU, vLLM 0.32 drops each cached graph for want of this method, which would hide a wrong cache key."""
    graph = load(*args, **kwargs)
    graph._artifacts.compiled_fn.finalize_loading = lambda _: None
    return graph


def register_models():
    """vLLM would start a process to inspect a model that it knows only by name."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.gpt2 import GPT2LMHeadModel
    from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM

    for architecture in (GPT2LMHeadModel, Qwen2ForCausalLM):
        ModelRegistry.register_model(architecture.__name__, architecture)


def start(model, **settings):
    from vllm import LLM
    from vllm.v1.engine import core
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    register_models()
    # The ranks have met already, so the address only names vLLM's own shared memory. Where the names differ it uses
    # gloo, so these tests take one route on every CPU.
    rank = dist.get_rank()
    ExecutorWithExternalLauncher._distributed_args = lambda _: (f"file:///rank{rank}", rank, rank)

    core.cleanup_dist_env_and_memory = lambda: None  # an engine that ends leaves the process groups for the next
    _running.clear()
    _running.append(LLM(str(model), distributed_executor_backend="external_launcher", seed=0, **SETTINGS | settings))
    return _running[0]


def start_eager(model):
    start(model, enforce_eager=True)


def greedy(llm, prompts=PROMPTS, **keywords):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False, **keywords)
    return [list(output.outputs[0].token_ids) for output in outputs]


def generate(model, adapter=None, **settings):
    from vllm.compilation.counter import compilation_counter
    from vllm.lora.request import LoRARequest

    loaded = compilation_counter.num_aot_artifacts_loaded
    with plugin_log() as log:
        llm = start(model, enable_lora=adapter is not None, **settings)
    with collectives() as ops:
        tokens = greedy(llm, lora_request=adapter and LoRARequest("adapter", 1, str(adapter)))
    assert adapter is None or tokens != greedy(llm), "the adapter had no effect"
    return Run(tokens, Counter(ops), log, compilation_counter.num_aot_artifacts_loaded > loaded)


def ours(fused, summed=0):
    """The collectives of a generation. Each step also sums the embedding and gathers the logits."""
    step = {"flashcomm::mm_all_reduce": fused, "flashcomm::all_reduce": summed + 1, "flashcomm::all_gather": 1}
    return {name: count * NEW_TOKENS for name, count in step.items() if count}


@contextlib.contextmanager
def collectives():
    """Yields a list that ends up with the collectives that the profiler saw, flashcomm's and gloo's, in order."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    names += [event.name() for event in events if event.name().startswith(("flashcomm::", "c10d::"))]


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

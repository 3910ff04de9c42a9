"""vllm-ascend's real worker on each rank, and forward passes of the model that it loads.

Its model runner prepares a step with Triton kernels, which the stand-in cannot run. So `_forward` describes the batch
to the attention layers itself, and calls the model as the runner would.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import logging
import multiprocessing
import os
from multiprocessing import forkserver
from typing import NamedTuple

import numpy
import pytest
import torch
import torch.distributed as dist

from cann import take_calls
from models import BATCHES
from ranks import World

BLOCK_SIZE = 128
MAX_SEQUENCES = 3
SETTINGS = {
    "dtype": "float16",  # attention takes only 16 bits, of which this type keeps more
    "max_model_len": BLOCK_SIZE,
    "max_num_batched_tokens": 256,
    "max_num_seqs": MAX_SEQUENCES,
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "external_launcher",
}

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload", "flashcomm", "pytest"])


class Run(NamedTuple):
    """What one rank saw."""

    logits: list[numpy.ndarray]  # for each batch
    calls: list[list[dict]]  # for each batch, what reached CANN
    log: list[str]  # the plug-in's


@contextlib.contextmanager
def playing(soc):
    """Makes the ranks that start in this context run on that chip."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN_SOC", soc)
        yield
    forkserver._forkserver._stop()  # vllm-ascend takes note of the chip as it is imported


def run(model, environment, before=None, **settings):
    """Each rank's run of the batches, in new processes, which first call `before`."""
    with World(2, "hccl", before_init=functools.partial(_prepare, model, environment), context=_CONTEXT) as ranks:
        if before:
            ranks.run(before)
        return ranks.run(_run, model, settings)


def _prepare(folder, environment, rank):
    importlib.import_module("preload")  # the fork server hides an ImportError
    for name in [name for name in os.environ if name.startswith("FLASHCOMM_") and name != "FLASHCOMM_PROFILE"]:
        del os.environ[name]
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), VLLM_CACHE_ROOT=f"{folder}/cache")
    # vllm-ascend leaves files in both of these folders.
    os.environ["HOME"] = str(folder)
    os.chdir(folder)
    gc.collect = lambda *_: 0  # vLLM's full collections are most of the time that a small model takes to load


def _run(model, settings):
    seen = Run([], [], [])
    logging.getLogger("vllm.flashcomm").addFilter(lambda record: seen.log.append(record.getMessage()) or True)
    worker = _start(model, settings)
    cached = [0] * MAX_SEQUENCES
    for batch in BATCHES:
        take_calls()
        seen.logits.append(_forward(worker, batch, cached).float().cpu().numpy())
        seen.calls.append(take_calls())
        cached = [length + len(tokens) for length, tokens in zip(cached, batch, strict=True)]
    return seen


def _start(model, settings):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # vLLM would start a process to inspect the model's class.
    _LazyRegisteredModel.inspect_model_cls = lambda lazy: _ModelInfo.from_model_cls(lazy.load_model_cls())

    rank = dist.get_rank()
    config = EngineArgs(str(model), tensor_parallel_size=dist.get_world_size(), **SETTINGS | settings)
    config = config.create_engine_config()
    worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
    # The ranks have met already, so the address is not used.
    worker.init_worker([{"vllm_config": config, "rank": rank, "local_rank": rank, "distributed_init_method": "env://"}])
    worker.init_device()
    worker.load_model()
    for layer in config.compilation_config.static_forward_context.values():
        shape = (2, MAX_SEQUENCES, BLOCK_SIZE, layer.num_kv_heads, layer.head_size)
        layer.kv_cache = torch.empty(shape, dtype=config.model_config.dtype, device="npu").unbind()
    return worker


@torch.inference_mode()
def _forward(worker, batch, cached):
    """The logits of all tokens. Each sequence has the cache block of its own number."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm_ascend.attention.attention_v1 import AscendAttentionState, AscendMetadata

    active = [sequence for sequence, tokens in enumerate(batch) if tokens]
    places = [(sequence, cached[sequence] + i) for sequence in active for i in range(len(batch[sequence]))]
    longest = max(map(len, batch))
    if not any(cached):
        state = AscendAttentionState.PrefillNoCache
    else:
        state = AscendAttentionState.DecodeOnly if longest == 1 else AscendAttentionState.ChunkedPrefill
    integers = functools.partial(torch.tensor, dtype=torch.int32, device="npu")
    metadata = AscendMetadata(
        attn_state=state,
        attn_mask=torch.empty(2048, 2048, dtype=torch.int8, device="npu"),  # the stand-in goes by the sparse mode
        num_actual_tokens=len(places),
        max_query_len=longest,
        actual_seq_lengths_q=list(itertools.accumulate(len(batch[sequence]) for sequence in active)),
        seq_lens_list=[cached[sequence] + len(batch[sequence]) for sequence in active],
        block_tables=integers([[sequence] for sequence in active]),
        slot_mapping=integers([sequence * BLOCK_SIZE + position for sequence, position in places]),
    )
    config, model = worker.vllm_config, worker.get_model()
    tokens = integers([token for tokens in batch for token in tokens])
    positions = integers([position for _, position in places], dtype=torch.int64)
    for_each_layer = dict.fromkeys(config.compilation_config.static_forward_context, metadata)
    with set_current_vllm_config(config), set_forward_context(for_each_layer, config, num_tokens=len(places)):
        if longest > 1 or config.model_config.enforce_eager:
            return model.compute_logits(model(input_ids=tokens, positions=positions))
        # The runner captures a decode step. Its result here is the replay's, because a capture computes nothing.
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            hidden = model(input_ids=tokens, positions=positions)
        graph.replay()
        return model.compute_logits(hidden)

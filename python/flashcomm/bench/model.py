"""`flashcomm bench model`: time to first token and per token, through `generate`."""

import argparse
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import flashcomm
from flashcomm._group import current_device
from flashcomm.bench.baselines import batch_scheduling, on_every_thread
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Timer, TokenClock, Variant
from flashcomm.hf.loading import import_transformers, is_quantized
from flashcomm.layers.base import ParallelLayer

PLAIN = "FC1 off, fusion off"


def measure(args: argparse.Namespace, report: Report) -> None:
    timer = Timer(current_device(args.device), args.rounds)
    variants = _ours(args)
    model = variants[PLAIN].run()
    backend = next(iter(flashcomm.explain(model).routes.values())).backend
    threads = torch.get_num_threads()
    report.note(f"{dist.get_world_size()} ranks of {threads} thread(s), on {backend}, in {model.dtype}.")
    if is_quantized(args.model):
        report.note("The checkpoint is quantised or a GGUF file, so transformers is left out.")
    elif timer.device.type == "cpu" and not args.no_peers:
        variants = _baselines(args.model, model, timer, report) | variants
    reference = next(iter(variants))

    with torch.no_grad():
        _check(variants, prompt_for(model, 2, 9), timer)
        for batch, length in itertools.product(args.batches, args.prompts):
            ids, case = prompt_for(model, batch, length), f"{batch} x {length}"
            timings = timer.interleave(case, variants, partial(time_generate, ids, args.new_tokens))
            for column, section in enumerate(("time to first token", "time per token")):
                report.add(section, case, {name: both[column] for name, both in timings.items()}, reference)


def is_int8(model: Any) -> bool:
    return any(parameter.dtype == torch.int8 for parameter in model.parameters())


def prompt_for(model: Any, batch: int, length: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary // 2, (batch, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def time_generate(ids: Tensor, new_tokens: int, name: str, get_model: Any) -> tuple[float, float]:
    if (model := get_model()) is None:
        return 0, 0
    clock, length = TokenClock(), {"max_new_tokens": new_tokens, "pad_token_id": 0}
    # An end token that never comes. `min_new_tokens` would add two passes over the vocabulary to every step.
    length["eos_token_id"] = model.config.get_text_config().vocab_size
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, num_beams=1, streamer=clock, **length)
    return clock.to_first_token, clock.per_token


def with_settings(model: Any, **settings: Any) -> Variant:
    """A variant whose `run` returns the model to time: the same weights, with these fields of its config changed."""

    @contextlib.contextmanager
    def switched() -> Iterator[None]:
        for module in model.modules():
            if isinstance(module, ParallelLayer):
                module._config = dataclasses.replace(module._config, **settings)
        yield

    return Variant(lambda: model, switched)


def _ours(args: argparse.Namespace) -> dict[str, Variant]:
    def load(quantization: str | None) -> Any:
        config = dataclasses.replace(args.config, quantization=quantization)
        return flashcomm.from_pretrained(args.model, config=config, dtype=args.dtype, device=args.device)

    model, switches = load(None), itertools.product(("off", "on"), repeat=2)
    variants = {
        f"FC1 {fc1}, fusion {fusion}": with_settings(model, fc1=fc1, fusion=fusion, overlap="off")
        for fc1, fusion in switches
    }
    variants["overlap, fusion on"] = with_settings(model, fc1="off", fusion="on", overlap="on")
    variants["auto"] = with_settings(model, fc1="auto", fusion="auto", overlap=args.config.overlap)
    if args.config.quantization:
        model = load(args.config.quantization)
        title = "int4" if args.config.quantization == "int4" else "W8A8"
        variants |= {
            f"{title}, FC1 {fc1}, fusion on": with_settings(model, fc1=fc1, fusion="on", overlap="off")
            for fc1 in ("off", "on")
        }
    return variants


def _baselines(folder: str, ours: Any, timer: Timer, report: Report) -> dict[str, Variant]:
    """Plain transformers runs on rank 0 while the other ranks sleep."""
    load = partial(type(ours).from_pretrained, folder, dtype=ours.dtype)
    whole = load() if dist.get_rank() == 0 else None
    cores = set().union(*timer.gather(os.sched_getaffinity(0)))
    all_threads = min(sum(timer.gather(torch.get_num_threads())), len(cores))
    baselines = {
        f"transformers, {threads} thread{'s' * (threads > 1)}": Variant(lambda: whole, partial(_using, cores, threads))
        for threads in (1, all_threads)
    }
    failure = ""
    try:
        parallel = load(distributed_config=import_transformers().DistributedConfig(tp_size=dist.get_world_size()))
        parallel(prompt_for(ours, 1, 2))
    except Exception as error:  # transformers raises errors of every kind here
        failure = " ".join(str(error).split())[:200] or type(error).__name__
    if failure := max(timer.gather(failure)):
        report.note(f"transformers' own tensor parallelism fails on this model: {failure}")
        return baselines
    baselines["transformers TP"] = Variant(lambda: parallel)
    return baselines | {"transformers TP under chrt -b 0": Variant(lambda: parallel, batch_scheduling)}


@contextlib.contextmanager
def _using(cores: set[int], threads: int) -> Iterator[None]:
    own_cores, own_threads = os.sched_getaffinity(0), torch.get_num_threads()
    on_every_thread(os.sched_setaffinity, cores if threads > 1 else own_cores)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        on_every_thread(os.sched_setaffinity, own_cores)
        torch.set_num_threads(own_threads)


def _check(variants: dict[str, Variant], ids: Tensor, timer: Timer) -> None:
    """Every variant's logits against the first one's; int4's, which lie far from those, against its first one's.

    It warms them up too.
    """
    firsts: dict[bool, Tensor] = {}
    for name, variant in variants.items():
        with variant.setting():
            model, right = variant.run(), True
            if model is not None:
                logits = model(ids).logits.float()
                expected = firsts.setdefault(name.startswith("int4"), logits)
                tolerance = 0.2 if is_int8(model) else 1e-3 if model.dtype == torch.float32 else 0.1
                # The median, because on random tokens rounding alone sends a few positions far apart.
                right = bool(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() <= tolerance)
        timer.require(name, right)

"""Answer a prompt with a model split over several ranks."""

import argparse
import dataclasses
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

import flashcomm
from flashcomm.bench.timing import TokenClock
from flashcomm.cli import arguments, launch
from flashcomm.cli.prompt import read_prompt
from flashcomm.models.loading import download, import_transformers, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fc1", "fusion", "quantization", "ep_size", "wire", "overlap", "graph")
    arguments.add_ranks(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", metavar="FILE", help="UTF-8 or UTF-16 text; - for standard input")
    parser.add_argument("--raw", action="store_true", help="do not wrap the prompt in the chat template")
    most = arguments.whole_number(1, 1 << 30)
    parser.add_argument("--max-new-tokens", type=most, default=128, metavar="N", help="default: 128")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming the text")


@dataclasses.dataclass(frozen=True)
class _Job:
    model: str
    config: flashcomm.Config
    dtype: str | None
    device: str
    prompt_ids: list[int]
    max_new_tokens: int
    stream: bool


def run(args: argparse.Namespace) -> int:
    ranks = launch.count_ranks(args)
    report = launch.run_ranks(ranks, args.device, _generate, _prepare(args))
    if report is None:
        return 0
    if args.json:
        print(json.dumps(report), flush=True)
    speed = report["tokens_per_second"]
    _note(
        f"{len(report['token_ids'])} tokens on {ranks} rank{'s' * (ranks > 1)} ({report['backend']}): "
        f"time to first token {report['time_to_first_token_seconds'] * 1e3:.0f} ms"
        + (f", then {speed:.1f} tokens/s" if speed else "")
    )
    return 0


def _note(text: str) -> None:
    if os.environ.get("RANK", "0") == "0" or not launch.under_torchrun():
        print(text, file=sys.stderr, flush=True)


def _prepare(args: argparse.Namespace) -> _Job:
    """Checks all that can be checked before a rank starts, and fetches the model once."""
    config, prompt, model = arguments.config_of(args), read_prompt(args.prompt, args.prompt_file), args.model
    limit = getattr(read_config(model).get_text_config(), "max_position_embeddings", None) or sys.maxsize
    ids = _tokenize(model, prompt, args.raw, limit)
    if len(ids) + args.max_new_tokens > limit:
        _note(f"The model's context of {limit} tokens leaves room for only {limit - len(ids)} new ones.")
    folder, room = download(model), min(args.max_new_tokens, limit - len(ids))
    _note(f"Loading {args.model} ...")
    return _Job(str(folder), config, args.dtype, args.device, ids, room, not args.json)


def _load_tokenizer(model: str) -> Any:
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)


def _tokenize(model: str, prompt: str, raw: bool, limit: int) -> list[int]:
    tokenizer = _load_tokenizer(model)
    if len(prompt) > limit and len(prompt) > limit * max(map(len, tokenizer.get_vocab())):
        raise ValueError(
            f"the prompt has {len(prompt)} characters, far more than the model's context of {limit} tokens"
        )
    if raw or not tokenizer.chat_template:
        ids = tokenizer(prompt)["input_ids"]
    else:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    if not ids:
        raise ValueError(f"the prompt has no tokens; does '{model}' come with a tokenizer?")
    if len(ids) >= limit:
        raise ValueError(f"the prompt has {len(ids)} tokens, but the model's context holds {limit}, with the answer")
    return ids


def _generate(job: _Job) -> dict[str, Any] | None:
    transformers, speaks = import_transformers(), dist.get_rank() == 0
    transformers.logging.set_verbosity_error()
    started = time.perf_counter()
    model = flashcomm.from_pretrained(job.model, config=job.config, dtype=job.dtype, device=job.device)
    if not model.can_generate():
        raise ValueError(f"the checkpoint is a {type(model).__name__}, which cannot generate text")
    tokenizer = _load_tokenizer(job.model) if speaks else None
    flashcomm.warmup()
    loaded = time.perf_counter()
    if speaks:
        _note(f"Loaded in {loaded - started:.1f} s.")

    printer = None
    if tokenizer and job.stream:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    clock = TokenClock(printer)
    ids = torch.tensor([job.prompt_ids], device=model.device)
    with torch.inference_mode():
        options = {"max_new_tokens": job.max_new_tokens, "do_sample": False, "num_beams": 1, "streamer": clock}
        new_ids = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
    if tokenizer is None:
        return None

    explanation = flashcomm.explain(model, ids.shape)
    return {
        "text": tokenizer.decode(new_ids, skip_special_tokens=True),
        "token_ids": new_ids,
        "prompt_tokens": ids.shape[1],
        "tp": dist.get_world_size(),
        "backend": next(iter(explanation.routes.values())).backend,
        "fc1": explanation.context is not None and explanation.context.enabled,
        "load_seconds": loaded - started,
        "time_to_first_token_seconds": clock.to_first_token,
        "tokens_per_second": 1 / clock.per_token if clock.per_token else None,
    }

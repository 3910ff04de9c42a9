"""Answer a prompt, or chat, with a model split over several ranks."""

import argparse
import contextlib
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

import flashcomm
from flashcomm.cli import answer, arguments, launch
from flashcomm.cli.answer import note
from flashcomm.cli.chat import Chat
from flashcomm.cli.prompt import Prompter, load_tokenizer, read_prompt
from flashcomm.hf.loading import download, import_transformers, read_config
from flashcomm.ranks.external import find_job
from flashcomm.ranks.processes import forking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "fc1", "fusion", "quantization", "ep_size", "wire", "overlap", "graph")
    parser.add_argument("--revision", type=str.strip, metavar="NAME", help="a branch, tag or commit on the hub")
    arguments.add_plan(parser)
    arguments.add_ranks(parser, fewest=1)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="with no prompt, a terminal gets a chat")
    prompt.add_argument("--prompt-file", metavar="FILE", help="UTF-8 or UTF-16 text; - for standard input")
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    parser.add_argument("--raw", action="store_true", help="do not wrap the prompt in the chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming the text")
    answer.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    is_chat = args.prompt is None and args.prompt_file is None  # whose ranks take their threads from this process
    with forking() if args.device == "cpu" and not find_job() and not is_chat else contextlib.nullcontext():
        return _run(args, is_chat)


def _run(args: argparse.Namespace, is_chat: bool) -> int:
    """Checks all that can be checked before a rank starts, and fetches the model and imports its code once."""
    ranks, options = launch.count_ranks(args), answer.options_of(args)
    keywords = {"config": arguments.config_of(args), "dtype": args.dtype, "device": args.device, "plan": args.plan}
    if is_chat:
        _check_can_chat(args)
    prompt = "" if is_chat else read_prompt(args.prompt, args.prompt_file)
    if args.revision and os.path.exists(args.model):
        kind = "file" if os.path.isfile(args.model) else "folder"
        raise ValueError(f"--revision is for a model on the hub, but '{args.model}' is a {kind}")
    source = {"revision": args.revision or None, "plan": args.plan}
    config = read_config(args.model, **source)
    import_transformers().MODEL_MAPPING.get(type(config), None)
    prompter = Prompter(args.model, config, source["revision"], args.system, args.raw)
    ids = prompter.encode([prompt or "Hello"])
    if not is_chat:
        options = answer.with_room(options, len(ids), prompter.limit)
    folder = str(download(args.model, **source))
    note(f"Loading {args.model} ...")
    if is_chat:
        _chat(folder, keywords | {"tp": ranks}, prompter, options, args.seed)
        return 0

    result = launch.run_ranks(ranks, args.device, _generate, folder, keywords, ids, options, args.seed, not args.json)
    if result is not None:
        report, speed = result
        if args.json:
            print(json.dumps(report), flush=True)
        note(f"{len(report['token_ids'])} tokens on {ranks} rank{'s' * (ranks > 1)} ({report['backend']}): {speed}")
    return 0


def _check_can_chat(args: argparse.Namespace) -> None:
    if job := find_job():
        why = f"under {job.launcher} there is no chat"
    elif sys.stdin is None or not sys.stdin.isatty():
        why = "a chat needs a terminal"
    elif args.json:
        why = "a chat has no --json"
    else:
        return
    raise ValueError(f"give --prompt TEXT, or --prompt-file FILE with - for standard input; {why}")


def _chat(folder: str, keywords: dict[str, Any], prompter: Prompter, options: dict[str, Any], seed: int | None) -> None:
    """`generate` runs in this process, which can read the terminal."""
    try:
        model = flashcomm.from_pretrained(folder, **keywords)
        if seed is not None:
            torch.manual_seed(seed)
        Chat(model, prompter, options).run()
    except RuntimeError as error:
        raise launch.CommandError(launch.one_line(error)) from error


def _generate(
    folder: str, keywords: dict[str, Any], ids: list[int], options: dict[str, Any], seed: int | None, stream: bool
) -> tuple[dict[str, Any], str] | None:
    """On rank 0, the report and the speed in words."""
    tokenizer = load_tokenizer(folder, None) if dist.get_rank() == 0 else None
    import_transformers().logging.set_verbosity_error()
    started = time.perf_counter()
    model = flashcomm.from_pretrained(folder, **keywords)
    flashcomm.warmup()
    load_seconds = time.perf_counter() - started
    if tokenizer is not None:
        note(f"Loaded in {load_seconds:.1f} s.")
    if seed is not None:
        torch.manual_seed(seed)
    reply = answer.answer(model, ids, options, tokenizer if stream else None)
    if tokenizer is None:
        return None

    explanation = flashcomm.explain(model, (1, len(ids)))
    return {
        "text": tokenizer.decode(reply.token_ids, skip_special_tokens=True),
        "token_ids": reply.token_ids,
        "prompt_tokens": len(ids),
        "tp": dist.get_world_size(),
        "backend": next(iter(explanation.routes.values())).backend,
        "fc1": explanation.context is not None and explanation.context.enabled,
        "load_seconds": load_seconds,
        "time_to_first_token_seconds": reply.clock.to_first_token,
        "tokens_per_second": 1 / reply.clock.per_token if reply.clock.per_token else None,
    }, reply.speed

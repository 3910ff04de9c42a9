"""Answer a prompt, or chat, with a model split over several ranks."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import flashcomm
from flashcomm._group import group_info
from flashcomm.cli import answer, arguments, hosts, launch, source
from flashcomm.cli.answer import Answerer, note
from flashcomm.cli.chat import Chat
from flashcomm.cli.prompt import Prompter, cached_tokenizer, read_prompt
from flashcomm.hf.loading import download, import_transformers, read_config
from flashcomm.ranks.external import find_job
from flashcomm.ranks.lead import Follower, Leader
from flashcomm.ranks.processes import forking

_DRAFTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="with no prompt, a terminal gets a chat")
    prompt.add_argument("--prompt-file", metavar="FILE", help="UTF-8 or UTF-16 text; - for standard input")
    parser.add_argument("--raw", action="store_true", help="do not wrap the prompt in the chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming the text")
    group = parser.add_argument_group("drafts", "A step checks several guessed tokens, for the sums of one.")
    drafts, count = group.add_mutually_exclusive_group(), arguments.whole_number(1, 64)
    about = "a smaller model with the same tokenizer"
    drafts.add_argument("--draft", "--draft-model", type=os.path.expanduser, metavar="MODEL", help=about)
    about = f"guess N tokens from what the text already has (default: {_DRAFTED})"
    drafts.add_argument("--prompt-lookup", type=count, nargs="?", const=_DRAFTED, metavar="N", help=about)
    answer.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    has_prompt = args.prompt is not None or args.prompt_file is not None
    # A chat's ranks take their threads from this process.
    with forking() if args.device == "cpu" and not find_job() and has_prompt else contextlib.nullcontext():
        return _run(args, has_prompt)


def _run(args: argparse.Namespace, has_prompt: bool) -> int:
    """Only the first rank needs a prompt or a terminal. The others do as it says."""
    ranks, options = launch.count_ranks(args), answer.options_of(args)
    options |= {"prompt_lookup_num_tokens": args.prompt_lookup} if args.prompt_lookup else {}
    if is_chat := not has_prompt and launch.is_first_rank():
        _check_can_chat(args)
    prompt = read_prompt(args.prompt, args.prompt_file) if has_prompt else "Hello"
    model = source.Source(args, args.raw)
    ids = model.prompter.encode([prompt])
    if has_prompt:
        options = answer.with_room(options, len(ids), model.prompter.limit)
    draft = _fetch_draft(args.draft, model) if args.draft else None
    folder = model.download()
    load = partial(_load, folder, draft, model.keywords)
    note(f"Loading {args.model} ...")
    if is_chat and not find_job():
        try:
            Chat(load(tp=ranks), model.prompter, options, args.seed).run()  # here, where the terminal can be read
        except RuntimeError as error:
            raise launch.CommandError(launch.one_line(error)) from error
        return 0

    lead: Callable[[Answerer, float], Any]
    if is_chat:
        lead = partial(_chat, model.prompter, options, args.seed)
    else:
        lead = partial(_answer_once, folder, ids, options, args.seed, not args.json)
    if result := launch.run_ranks(ranks, args.device, _lead_or_follow, load, draft is not None, lead):
        report, speed = result
        if args.json:
            print(json.dumps(report), flush=True)
        note(f"{len(report['token_ids'])} tokens on {ranks} rank{'s' * (ranks > 1)} ({report['backend']}): {speed}")
    return 0


def _check_can_chat(args: argparse.Namespace) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        why = "a chat needs a terminal"
    elif args.json:
        why = "a chat has no --json"
    else:
        return
    raise ValueError(f"give --prompt TEXT, or --prompt-file FILE with - for standard input; {why}")


def _fetch_draft(name: str, model: source.Source) -> str:
    sizes = [config.get_text_config().vocab_size for config in (read_config(name), model.config)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the draft has {sizes[0]} tokens and the model {sizes[1]}; they must share a tokenizer")
    return str(download(name))


def _load(folder: str, draft: str | None, keywords: dict[str, Any], **ranks: Any) -> Answerer:
    """The draft is split over the same ranks."""
    import_transformers().logging.set_verbosity_error()
    model = flashcomm.from_pretrained(folder, **keywords, **ranks)
    if draft is None:
        return Answerer(model)
    own: dict[str, Any] = {"config": dataclasses.replace(keywords["config"], ep_size=1, graph="off"), "plan": None}
    return Answerer(model, flashcomm.from_pretrained(draft, **keywords | own, **ranks))


def _lead_or_follow(load: Callable[[], Answerer], has_draft: bool, lead: Callable[[Answerer, float], Any]) -> Any:
    started, tp = time.perf_counter(), group_info(None)
    hosts.check_same_command("generate", draft="given" if has_draft else "not given")
    answerer = load()
    flashcomm.warmup()
    if tp.rank > 0:
        hosts.note_following()
        return answerer.follow(Follower(tp))
    answerer.leader = Leader(tp)
    note(f"Loaded in {(seconds := time.perf_counter() - started):.1f} s.")
    result = lead(answerer, seconds)
    answerer.leader.end()
    return result


def _chat(prompter: Prompter, options: dict[str, Any], seed: int | None, answerer: Answerer, _: float) -> None:
    Chat(answerer, prompter, options, seed).run()


def _answer_once(
    folder: str,
    ids: list[int],
    options: dict[str, Any],
    seed: int | None,
    stream: bool,
    answerer: Answerer,
    load_seconds: float,
) -> tuple[dict[str, Any], str]:
    """The report, and the speed in words."""
    tokenizer = cached_tokenizer(folder, None)
    if seed is not None:
        torch.manual_seed(seed)
    reply = answerer.answer(ids, options, tokenizer if stream else None, is_last=True)
    explanation = flashcomm.explain(answerer.model, (1, len(ids)))
    return {
        "text": tokenizer.decode(reply.token_ids, skip_special_tokens=True),
        "token_ids": reply.token_ids,
        "prompt_tokens": len(ids),
        "tp": dist.get_world_size(),
        "backend": next(iter(explanation.routes.values())).backend,
        "fc1": explanation.context is not None and explanation.context.enabled,
        "shares": list(explanation.shares),
        "load_seconds": load_seconds,
        "time_to_first_token_seconds": reply.clock.to_first_token,
        "tokens_per_second": 1 / reply.clock.per_token if reply.clock.per_token else None,
    }, reply.speed

"""Serve a model to OpenAI's clients, from this host or from several."""

import argparse
import contextlib
import importlib.util
import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

import flashcomm
from flashcomm.cli import answer, arguments, hosts, launch, source
from flashcomm.cli.answer import note
from flashcomm.cli.prompt import Prompter
from flashcomm.config import trim
from flashcomm.ranks.external import find_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser)
    group = parser.add_argument_group("the server")
    group.add_argument("--host", type=str.strip, default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s")
    about = "0 takes a free one (default: %(default)s)"
    group.add_argument("--port", type=arguments.whole_number(0, 65535), default=8000, metavar="N", help=about)
    key = group.add_mutually_exclusive_group()
    key.add_argument("--api-key", type=_key, metavar="KEY", help="which clients must send; or set FLASHCOMM_API_KEY")
    key.add_argument("--no-api-key", action="store_true", help="serve anyone who can reach --host")
    group.add_argument("--name", type=str.strip, help="what clients call the model (default: MODEL)")
    about = "the most answers that may run or wait (default: %(default)s)"
    group.add_argument("--max-queue", type=arguments.whole_number(1, 4096), default=128, metavar="N", help=about)
    answer.add_arguments(parser, "They hold for a request that sets none. The others are the model's own.", None)


def _key(text: str) -> str:
    if not trim(text):
        raise argparse.ArgumentTypeError("it is empty")
    return trim(text)


def run(args: argparse.Namespace) -> int:
    key = None if args.no_api_key else args.api_key or trim(os.environ.get("FLASHCOMM_API_KEY", "")) or None
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bind(args, key)) if launch.is_first_rank() else None
        if listener and (missing := [n for n in ("fastapi", "uvicorn", "openai") if not importlib.util.find_spec(n)]):
            raise ImportError(f'serve needs {", ".join(missing)}: pip install "flashcomm[serve]"')
        ranks, model = launch.count_ranks(args), source.Source(args)
        folder = model.download()
        note(f"Loading {args.model} ...")
        serve = partial(_serve, args, model.prompter, listener, key)
        if find_job():
            launch.run_ranks(ranks, args.device, _lead_or_follow, folder, model.keywords, serve)
            return 0
        try:
            from flashcomm.hf.batching import caller_steps

            loaded = flashcomm.from_pretrained(folder, tp=ranks, **model.keywords)
            stack.callback(loaded._flashcomm_ranks.close)
            serve(loaded, caller_steps(loaded))
        except RuntimeError as error:
            raise launch.CommandError(launch.one_line(error)) from error
    return 0


def _bind(args: argparse.Namespace, key: str | None) -> socket.socket:
    """Now, so that a port that is taken costs no loading. Nobody can connect until the model is ready."""
    try:
        found = socket.getaddrinfo(
            args.host.strip("[]") or None, args.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (key or args.no_api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise launch.CommandError(
                f"--host {args.host} lets other machines connect, so give --api-key KEY, or --no-api-key to do without"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise launch.CommandError(f"cannot listen on {args.host}, port {args.port}: {error.strerror}") from None
    return listener


def _lead_or_follow(folder: str, keywords: dict[str, Any], serve: Callable[[Any, Any], None]) -> None:
    from flashcomm.hf.batching import LeadSteps, follow_steps

    hosts.check_same_command("serve")
    model = flashcomm.from_pretrained(folder, **keywords)
    if dist.get_rank() > 0:
        hosts.note_following()
        follow_steps(model)
        return
    steps = LeadSteps(model)
    try:
        serve(model, steps)
    finally:
        with contextlib.suppress(RuntimeError):  # a rank is lost, which has been raised
            steps.end()


def _serve(
    args: argparse.Namespace, prompter: Prompter, listener: Any, key: str | None, model: Any, steps: Any
) -> None:
    from transformers.generation.continuous_batching.utils import logger

    from flashcomm.serve.app import Routes, serve
    from flashcomm.serve.engine import Engine
    from flashcomm.serve.prompts import Defaults, Prompts

    if not model.can_generate():
        raise ValueError(f"the checkpoint is a {type(model).__name__}, which cannot generate text")
    logger.setLevel(logging.CRITICAL)  # the one line at the end says the same
    engine = Engine(model, steps, args.max_queue)
    context = min(prompter.limit, engine.most_tokens)
    own = {name: getattr(model.generation_config, name, None) for name in (*answer.SAMPLING, "repetition_penalty")}
    given = {name: getattr(args, name) for name in (*own, "seed")}
    sampling = {name: value for name, value in (*own.items(), *given.items()) if value is not None}
    samples = bool(model.generation_config.do_sample) or any(given[name] is not None for name in answer.SAMPLING)
    prompts = Prompts(model, prompter.tokenizer, context, Defaults(sampling, samples, args.max_new_tokens, args.system))
    names = [args.name or args.model, args.model, Path(args.model).name, Path(args.model).name.removesuffix(".gguf")]
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    ready = partial(note, f"Serving {names[0]} at {url}, with a context of {context} tokens.")
    serve(Routes(engine, prompts, prompter.tokenizer, names, key), listener, ready)

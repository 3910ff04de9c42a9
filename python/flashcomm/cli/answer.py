"""One answer of a loaded model, and the options that shape it."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flashcomm.bench.timing import TokenClock
from flashcomm.cli import arguments, launch
from flashcomm.hf.loading import import_transformers
from flashcomm.ranks.external import find_job
from flashcomm.ranks.lead import Follower, Leader

SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _number(is_right: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_right(value)):
            raise argparse.ArgumentTypeError(f"'{text}' is not {expected}")
        return value

    return parse


_GREEDY = "The answer is greedy unless one of the first four is given. The others then are the model's own."


def add_arguments(parser: argparse.ArgumentParser, about: str = _GREEDY, new_tokens: int | None = 128) -> None:
    most, default = arguments.whole_number(1, 1 << 30), f"default: {new_tokens or 'what the context has room for'}"
    parser.add_argument("--max-new-tokens", type=most, default=new_tokens, metavar="N", help=default)
    group = parser.add_argument_group("sampling", about)
    fraction = _number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
    temperature = _number(lambda value: value == 0 or value >= 1e-5, "0, or a number from 0.00001")
    group.add_argument("--temperature", type=temperature, metavar="T", help="0 is greedy")
    group.add_argument("--top-k", type=arguments.whole_number(0, 1 << 30), metavar="N", help="0 keeps all tokens")
    group.add_argument("--top-p", type=fraction, metavar="P", help="keep the likeliest tokens that add up to P")
    group.add_argument("--min-p", type=fraction, metavar="P", help="keep tokens at least P times as likely as the best")
    penalty = _number(lambda value: value > 0, "a number above 0")
    group.add_argument("--repetition-penalty", type=penalty, metavar="X", help="1 is none")
    group.add_argument("--seed", type=arguments.whole_number(0, (1 << 64) - 1), metavar="N", help="to repeat a sample")


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `generate`."""
    sampling = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    options = sampling | {"do_sample": True} if sampling and args.temperature != 0 else {"do_sample": False}
    penalty = {} if args.repetition_penalty is None else {"repetition_penalty": args.repetition_penalty}
    return options | penalty | {"num_beams": 1, "max_new_tokens": args.max_new_tokens}


def with_room(options: dict[str, Any], prompt_tokens: int, limit: int) -> dict[str, Any]:
    if (room := limit - prompt_tokens) >= options["max_new_tokens"]:
        return options
    note(f"The model's context of {limit} tokens leaves room for only {room} new ones.")
    return options | {"max_new_tokens": room}


class Answer(NamedTuple):
    token_ids: list[int]
    clock: TokenClock

    @property
    def speed(self) -> str:
        rest = f", then {1 / self.clock.per_token:.1f} tokens/s" if self.clock.per_token else ""
        return f"time to first token {self.clock.to_first_token * 1e3:.0f} ms{rest}"


class Answerer:
    """Answers one prompt after another, and goes on from the last one's cache where it can."""

    def __init__(self, model: Any, draft: Any = None) -> None:
        if not model.can_generate():
            raise ValueError(f"the checkpoint is a {type(model).__name__}, which cannot generate text")
        self.model, self._draft = model, {} if draft is None else {"assistant_model": draft}
        self.leader: Leader | None = None  # if the other ranks `follow`
        self._cache: dict[str, Any] = {}  # as a keyword of `generate`
        self._cached_ids: list[int] = []

    def answer(self, ids: list[int], options: dict[str, Any], tokenizer: Any = None, is_last: bool = False) -> Answer:
        """With a tokenizer, it prints the text as it comes."""
        # A template may rewrite earlier turns, and then they are read again.
        goes_on = (
            bool(self._cache) and len(ids) > len(self._cached_ids) and ids[: len(self._cached_ids)] == self._cached_ids
        )
        if self.leader:
            self.leader.send({"ids": ids, "options": options, "goes_on": goes_on, "is_last": is_last})
        printer = None
        if tokenizer is not None:
            sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
            printer = import_transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        return Answer(self._generate(ids, options, goes_on, clock := TokenClock(printer)), clock)

    def follow(self, messages: Follower) -> None:
        """A chat goes on after an error or Ctrl-C on the first rank, which reports it."""
        for message in messages:
            with contextlib.nullcontext() if message["is_last"] else contextlib.suppress(RuntimeError, ValueError):
                self._generate(message["ids"], message["options"], message["goes_on"], None)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self.leader.waiting() if self.leader else contextlib.nullcontext()

    def _generate(self, ids: list[int], options: dict[str, Any], goes_on: bool, clock: TokenClock | None) -> list[int]:
        options, self._cache = options | self._draft | (self._cache if goes_on else {}), {}
        prompt = torch.tensor([ids], device=self.model.device)
        with torch.inference_mode():
            output = self.model.generate(
                prompt, attention_mask=torch.ones_like(prompt), streamer=clock, return_dict_in_generate=True, **options
            )
        tokens = output.sequences[0].tolist()
        # With drafts, transformers feeds the whole prompt on top of any cache that it is given.
        if not (self._draft or options.get("prompt_lookup_num_tokens")):
            self._cache = {name: value for name, value in output.items() if hasattr(value, "get_seq_length")}
        self._cached_ids = tokens[:-1]
        return tokens[len(ids) :]


def note(text: str) -> None:
    """Of a launcher's ranks, only the first speaks. Hosts that were started by hand each have a terminal."""
    if sys.stderr is not None and (launch.is_first_rank() or getattr(find_job(), "master", None)):
        print(text, file=sys.stderr, flush=True)

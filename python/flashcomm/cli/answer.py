"""One answer of a loaded model, and the options that shape it."""

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flashcomm.bench.timing import TokenClock
from flashcomm.cli import arguments, launch
from flashcomm.hf.loading import import_transformers

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    most = arguments.whole_number(1, 1 << 30)
    parser.add_argument("--max-new-tokens", type=most, default=128, metavar="N", help="default: 128")
    about = "The answer is greedy unless one of the first four is given. The others then are the model's own."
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
    sampling = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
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
    output: Any  # of `generate`

    @property
    def speed(self) -> str:
        rest = f", then {1 / self.clock.per_token:.1f} tokens/s" if self.clock.per_token else ""
        return f"time to first token {self.clock.to_first_token * 1e3:.0f} ms{rest}"


def answer(model: Any, prompt_ids: list[int], options: dict[str, Any], tokenizer: Any = None) -> Answer:
    """With a tokenizer, it prints the text as it comes."""
    if not model.can_generate():
        raise ValueError(f"the checkpoint is a {type(model).__name__}, which cannot generate text")
    printer = None
    if tokenizer is not None:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        printer = import_transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    clock, ids = TokenClock(printer), torch.tensor([prompt_ids], device=model.device)
    with torch.inference_mode():
        output = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return Answer(getattr(output, "sequences", output)[0, len(prompt_ids) :].tolist(), clock, output)


def note(text: str) -> None:
    if sys.stderr is not None and launch.is_first_rank():
        print(text, file=sys.stderr, flush=True)

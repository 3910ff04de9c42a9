"""The prompt: from the command line or a file to its tokens."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flashcomm
from flashcomm._text import read_text
from flashcomm.hf.loading import import_transformers

LARGEST_FILE = 64 << 20


def read_prompt(text: str | None, file: str | None) -> str:
    """The prompt from `--prompt` or `--prompt-file`. A file's final line ends are not part of it."""
    what = "the prompt" if file is None else f"the prompt file '{file}'"
    if file == "-" and sys.stdin is None:
        raise ValueError("cannot read the prompt: standard input is closed")
    if file is not None:
        try:
            with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
                text = read_text(stream, LARGEST_FILE, what).rstrip("\n")
        except OSError as error:
            raise ValueError(f"cannot read {what}: {error.strerror}") from None
    return check_text(text, what)


def check_text(text: str | None, what: str) -> str:
    if not text or not text.strip():
        raise ValueError(f"{what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid text in this terminal's encoding") from None
    return text


class Prompter:
    """Turns what the user says into the tokens that the model continues."""

    def __init__(self, model: str, config: Any, revision: str | None, system: str | None, raw: bool) -> None:
        self.limit = context_of(config)
        self.tokenizer, self._model = cached_tokenizer(model, revision), model
        self.is_raw = raw or not self.tokenizer.chat_template
        if system is not None and self.is_raw:
            why = "--raw leaves it out" if raw else f"'{model}' has none"
            raise ValueError(f"--system needs a chat template, but {why}; put the text at the start of the prompt")
        self._opening = [] if system is None else [{"role": "system", "content": check_text(system, "--system")}]

    def encode(self, turns: Sequence[str]) -> list[int]:
        """`turns` are the user's and the model's, one after the other."""
        from jinja2 import TemplateError

        tokenizer, limit, length = self.tokenizer, self.limit, sum(map(len, turns))
        if length > limit and length > limit * max(map(len, tokenizer.get_vocab())):
            raise ValueError(f"the prompt has {length} characters, far more than the model's context of {limit} tokens")
        if self.is_raw:
            ids = tokenizer("".join(turns))["input_ids"]
        else:
            chat = self._opening + [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
            try:
                ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
            except TemplateError as error:
                raise ValueError(f"the model's chat template refuses the prompt: {error}") from None
        if not ids:
            raise ValueError(f"the prompt has no tokens; does '{self._model}' come with a tokenizer?")
        if len(ids) >= limit:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {limit}, with the answer"
            )
        return ids


def context_of(config: Any) -> int:
    """The most tokens that a model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


@functools.cache  # for the ranks that are forks
def cached_tokenizer(model: str, revision: str | None) -> Any:
    import_transformers().logging.set_verbosity_error()
    return flashcomm.load_tokenizer(model, revision=revision)

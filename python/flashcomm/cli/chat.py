"""A conversation on a terminal, with a model that stays loaded."""

import contextlib
from typing import Any

import torch

from flashcomm.cli.answer import Answerer, note, with_room
from flashcomm.cli.prompt import Prompter, check_text

_HELP = "Type a message. Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D ends the chat."


class Chat:
    def __init__(self, answerer: Answerer, prompter: Prompter, options: dict[str, Any], seed: int | None) -> None:
        self._answerer, self._prompter, self._options = answerer, prompter, options
        self._turns: list[str] = []
        if seed is not None:
            torch.manual_seed(seed)

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history
        note(_HELP)
        while (text := self._read()) is not None:
            command = text.strip().lower()
            if command in ("/exit", "/quit"):
                return
            if command == "/clear":
                self._turns = []
                note("The conversation is forgotten.")
            elif command == "/help":
                note(_HELP)
            elif command:
                try:
                    self._reply(check_text(text, "the message"))
                except KeyboardInterrupt:
                    note("\nStopped. The model will not remember this message.")
                except ValueError as error:
                    note(f"Not answered: {error}." + " /clear starts afresh." * bool(self._turns))

    def _reply(self, text: str) -> None:
        prompter = self._prompter
        ids = prompter.encode([*self._turns, text])
        reply = self._answerer.answer(ids, with_room(self._options, len(ids), prompter.limit), prompter.tokenizer)
        note(f"({len(reply.token_ids)} tokens: {reply.speed})")
        if not prompter.is_raw:  # a model without a template continues each message by itself
            self._turns += [text, prompter.tokenizer.decode(reply.token_ids, skip_special_tokens=True)]

    def _read(self) -> str | None:
        with self._answerer.waiting():
            return _read_message()


def _read_message() -> str | None:
    """None at Ctrl-D."""
    try:
        return input("> ")
    except EOFError:
        print()
        return None
    except UnicodeDecodeError:
        note("That was not valid text in this terminal's encoding.")
        return ""

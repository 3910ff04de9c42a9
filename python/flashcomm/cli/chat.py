"""A conversation on a terminal, with a model that stays loaded."""

import contextlib
from typing import Any

from flashcomm.cli.answer import answer, note, with_room
from flashcomm.cli.prompt import Prompter, check_text

_HELP = "Type a message. Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D ends the chat."


class Chat:
    def __init__(self, model: Any, prompter: Prompter, options: dict[str, Any]) -> None:
        self._model, self._prompter, self._options = model, prompter, options
        self._turns: list[str] = []
        self._cache: dict[str, Any] = {}  # the last answer's, as a keyword of `generate`
        self._cached_ids: list[int] = []

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history
        note(_HELP)
        while (text := _read_message()) is not None:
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
        options = with_room(self._options, len(ids), prompter.limit) | {"return_dict_in_generate": True}
        cache, self._cache = self._cache, {}
        if len(ids) > len(self._cached_ids) and ids[: len(self._cached_ids)] == self._cached_ids:
            options |= cache  # a template may rewrite earlier turns, and then they are read again
        del cache
        reply = answer(self._model, ids, options, prompter.tokenizer)
        note(f"({len(reply.token_ids)} tokens: {reply.speed})")
        if not prompter.is_raw:  # a model without a template continues each message by itself
            self._turns += [text, prompter.tokenizer.decode(reply.token_ids, skip_special_tokens=True)]
        self._cache = {name: value for name, value in reply.output.items() if hasattr(value, "get_seq_length")}
        self._cached_ids = (ids + reply.token_ids)[:-1]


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

"""An answer's text as its tokens come. It holds back what may yet become a stop string or a tool call."""

from typing import Any

from flashcomm.serve.tools import Call, ToolFormat

_CONTEXT = 4  # tokens of a prompt, which decide whether what continues it begins with a space
_CUT, _THINK, _THOUGHT = "\N{REPLACEMENT CHARACTER}", "<think>", "</think>"


class Text:
    """If it has tools, `prompt` is a chat's. A call within the thoughts that begin an answer is not made."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: list[str], tools: ToolFormat | None) -> None:
        self._tokenizer, self._stops, self._tools = tokenizer, stops, tools
        self._kept = "".join([*stops, *([tools.sample, _THINK, _THOUGHT] if tools else [])])  # of special tokens
        ends = [prompt[-size:] for size in range(_CONTEXT, 2 * _CONTEXT)]  # one of which begins with a whole character
        self._tokens = [] if tools else next((end for end in ends if tokenizer.decode(end)[:1] != _CUT), ends[0])
        self._sent = _THINK * tokenizer.decode(prompt[-16:]).rstrip().endswith(_THINK)  # a template may open them
        self._decoded = len(self._tokens)  # the tokens whose text is known
        self._held = ""
        self.is_stopped = False
        self.calls: list[Call] = []

    def add(self, token: int) -> str:
        """What can be sent now."""
        if self._tokenizer.decode([token], skip_special_tokens=True) or self._tokenizer.decode([token]) in self._kept:
            self._tokens.append(token)
        self._decode(is_last=False)
        marks = [*self._stops, *([self._tools.opener] if self._tools else [])]
        end = len(self._held) - max((_begun(mark, self._held) for mark in marks), default=0)
        if self._tools:  # spaces before a call belong to it
            start = self._find_calls(self._tools)
            end = len(self._held[: end if start is None else min(end, start)].rstrip())
        return self._release(end)

    def finish(self, is_whole: bool) -> str:
        """The rest. If the model has ended the answer itself, this also finds the `calls`."""
        if not self.is_stopped:
            self._decode(is_last=True)
        if self._tools and is_whole and (start := self._find_calls(self._tools)) is not None:
            self.calls, rest = self._tools.parse(self._held[start:])
            self._held = self._held[:start] + (rest.rstrip() if self.calls else rest)
        return self._release(len(self._held))

    def _find_calls(self, tools: ToolFormat) -> int | None:
        text, skipped = self._sent + self._held, 0
        if text.lstrip().startswith(_THINK):
            if _THOUGHT not in text:
                return None
            skipped = max(text.index(_THOUGHT) - len(self._sent), 0)
        start = tools.find(self._held[skipped:], bool(self._sent.strip()) or skipped > 0)
        return None if start is None else skipped + start

    def _decode(self, is_last: bool) -> None:
        """A token may end inside a character, and its text may depend on the one before."""
        options = {"clean_up_tokenization_spaces": False}
        before, now = (self._tokenizer.decode(ids, **options) for ids in (self._tokens[: self._decoded], self._tokens))
        if len(now) > len(before) and (is_last or not now.endswith(_CUT)):
            self._held += now[len(before) :]
            self._tokens = self._tokens[self._decoded :]
            self._decoded = len(self._tokens)
        if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
            self._held, self.is_stopped = self._held[: min(found)], True

    def _release(self, end: int) -> str:
        text, self._held = self._held[:end], self._held[end:]
        self._sent += text
        return text


def _begun(mark: str, text: str) -> int:
    """The length of the longest end of `text` with which `mark` begins."""
    return next((size for size in range(min(len(mark), len(text)), 0, -1) if text.endswith(mark[:size])), 0)

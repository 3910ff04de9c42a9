"""How a model writes a tool call, as its own chat template shows."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

_NAME, _ARGUMENTS = "sample_tool", {"sample_key": "sample value"}
_SCHEMA = {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A text."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}}]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolFormat:
    opener: str  # with which a call begins; if there is none, the whole answer is the call, as JSON
    read: Callable[[str, list[Any]], list[Call]]  # from the text and the tools
    sample: str = "<tool_call></tool_call>"  # a call as the template writes it
    tools: list[Any] = dataclasses.field(default_factory=list)  # those of one request

    @classmethod
    def of(cls, tokenizer: Any, config: Any) -> "ToolFormat | None":
        """None unless the template takes tools, and a call that it writes is read back as it was."""
        try:
            plain, called = (_render(tokenizer, each) for each in ({"content": "Text."}, {"tool_calls": [_CALL]}))
        except (TemplateError, TypeError, ValueError):
            return None
        if _NAME not in plain:
            return None
        written = called[
            next((i for i, pair in enumerate(zip(plain, called, strict=False)) if len(set(pair)) > 1), 0) :
        ]
        if _NAME not in written:  # it describes tools, but does not write their calls
            return cls("<tool_call>", _read_json) if "<tool_call>" in plain else None
        opener = "".join(re.findall(r"^\s*(<[^<>]+>|\[[A-Z_]+\])", written))
        for read in (_read_json, partial(_read_by_template, tokenizer, config)):
            found = cls(opener, read, written, _TOOLS)
            if found.find(written, False) is not None and found.parse(written)[0] == [Call(_NAME, _ARGUMENTS)]:
                return found
        return None

    def find(self, text: str, has_begun: bool) -> int | None:
        """Where calls may start in text that is not yet sent, with the spaces before them."""
        if self.opener:
            found = re.search(rf"\s*{re.escape(self.opener)}", text)
            return found and found.start()
        return 0 if not has_begun and text.lstrip()[:1] in "{[" else None

    def parse(self, text: str) -> tuple[list[Call], str]:
        """The calls, and the text that is not part of any."""
        closer = self.opener.replace("<", "</")
        is_closed = closer != self.opener and closer in self.sample
        blocks = (
            re.findall(rf"(?s)\s*{re.escape(self.opener)}.*?(?:{re.escape(closer)}|$)", text) if is_closed else [text]
        )
        calls: list[Call] = []
        for block in blocks:
            if found := self._calls_in(block):
                calls, text = calls + found, text.replace(block, "", 1)
        return calls, text

    def _calls_in(self, text: str) -> list[Call]:
        """None of them if the text is not what it seemed."""
        names = {tool["function"]["name"] for tool in self.tools}
        with contextlib.suppress(ValueError, RuntimeError, KeyError):
            return [call for call in self.read(text, self.tools) if self.opener or call.name in names]
        return []


def _render(tokenizer: Any, answer: dict[str, Any]) -> str:
    chat = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "", **answer}]
    return tokenizer.apply_chat_template(chat, tools=_TOOLS, tokenize=False)


def _read_json(text: str, tools: list[Any]) -> list[Call]:
    calls = []
    for value in _objects_in(text):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(value.get("name"), str) and isinstance(arguments, dict):
            calls.append(Call(value["name"], arguments))
    return calls


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        value, end = json.JSONDecoder().raw_decode(text, start)
        yield value


def _read_by_template(tokenizer: Any, config: Any, text: str, tools: list[Any]) -> list[Call]:
    """For calls that are not JSON, such as Qwen3.5's."""
    from transformers.cli.serving.utils import get_response_template

    if (template := get_response_template(tokenizer, config)) is None:
        return []
    calls = tokenizer.parse_response(text, template, prefix="", tools=tools).get("tool_calls") or []
    return [Call(call["function"]["name"], call["function"]["arguments"]) for call in calls]

"""Answers in OpenAI's shapes, whole or piece by piece."""

import json
import secrets
import string
import time
from collections.abc import AsyncIterator
from typing import Any

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from flashcomm.serve.engine import Answer, Piece
from flashcomm.serve.fields import ChatRequest, Common, RequestError


class Reply:
    """To a request for a completion."""

    prefix = "cmpl"
    whole_kind: tuple[Any, str] = Completion, "text_completion"
    piece_kind = whole_kind

    def __init__(self, request: Common, answers: list[Answer], model: str, tokenizer: Any) -> None:
        self.request, self.answers, self._tokenizer = request, answers, tokenizer
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._offsets = [0] * len(answers)

    async def whole(self, pieces: AsyncIterator[Piece]) -> str:
        joined = [Piece(place, "", [], None) for place in range(len(self.answers))]
        async for place, text, logprobs, reason in pieces:
            joined[place].logprobs.extend(logprobs)
            joined[place] = joined[place]._replace(text=joined[place].text + text, finish_reason=reason)
        return self._json(self.whole_kind, [self.choice(each, is_whole=True) for each in joined], usage=self._usage())

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        try:
            for choice in self.openings():
                yield _event(self._json(self.piece_kind, [choice]))
            async for piece in pieces:
                yield _event(self._json(self.piece_kind, [self.choice(piece, is_whole=False)]))
            if self.request.stream_options.include_usage:
                yield _event(self._json(self.piece_kind, [], usage=self._usage()))
            yield _event("[DONE]")
        except RequestError as error:
            yield _event(json.dumps(error.body))

    def openings(self) -> list[dict[str, Any]]:
        return []

    def choice(self, piece: Piece, is_whole: bool) -> dict[str, Any]:
        logprobs: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, own in piece.logprobs:
            best = {self.word(other): value for other, value in reversed(own.best)}
            row = word, *_ = self.word(token), own.chosen, best, self._offsets[piece.choice]
            self._offsets[piece.choice] += len(word)
            for column, value in zip(logprobs.values(), row, strict=True):
                column.append(value)
        fields = {"text": piece.text, "logprobs": logprobs if piece.logprobs else None}
        return fields | {"index": piece.choice, "finish_reason": piece.finish_reason}

    def word(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def _usage(self) -> dict[str, Any]:
        firsts = self.answers[:: self.request.n]  # a prompt counts once
        prompt, completion = sum(len(each.prompt) for each in firsts), sum(each.count for each in self.answers)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(each.reused or 0 for each in firsts)}}

    def _json(self, kind: tuple[Any, str], choices: list[dict[str, Any]], **more: Any) -> str:
        shaped = kind[0].construct(object=kind[1], choices=choices, **self._head, **more)
        return shaped.to_json(indent=None, warnings=False)  # a completion's piece has no finish reason


class ChatReply(Reply):
    request: ChatRequest
    prefix = "chatcmpl"
    whole_kind, piece_kind = (ChatCompletion, "chat.completion"), (ChatCompletionChunk, "chat.completion.chunk")

    def openings(self) -> list[dict[str, Any]]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": place, "delta": delta, "finish_reason": None} for place in range(len(self.answers))]

    def choice(self, piece: Piece, is_whole: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"content": piece.text}
        if piece.finish_reason == "tool_calls":
            calls = self.answers[piece.choice].text.calls[: None if self.request.parallel_tool_calls else 1]
            places = [{} if is_whole else {"index": place} for place in range(len(calls))]
            message = {
                "content": piece.text or None,
                "tool_calls": [_call(*c) | p for c, p in zip(calls, places, strict=True)],
            }
        content = [
            self._logprob(token, own.chosen) | {"top_logprobs": [self._logprob(*each) for each in own.best]}
            for token, own in piece.logprobs
        ]
        return {
            "index": piece.choice,
            **({"message": {"role": "assistant", **message}} if is_whole else {"delta": message}),
            "logprobs": {"content": content} if self.request.logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def _logprob(self, token: int, value: float) -> dict[str, Any]:
        word = self.word(token)
        is_part = "\N{REPLACEMENT CHARACTER}" in word
        return {"token": word, "logprob": value, "bytes": None if is_part else list(word.encode())}


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    name_of_call = "".join(secrets.choice(string.ascii_letters) for _ in range(9))  # as Mistral's template demands
    return {"id": name_of_call, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def _event(data: str) -> str:
    return f"data: {data}\n\n"

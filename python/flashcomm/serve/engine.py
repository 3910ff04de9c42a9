"""Runs the answers of all requests through one manager of continuous batching, and hands each request its own."""

import asyncio
import dataclasses
import itertools
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from flashcomm.hf.batching.manager import Manager
from flashcomm.serve.fields import RequestError
from flashcomm.serve.sampler import Logprobs, Sampler
from flashcomm.serve.text import Text


@dataclasses.dataclass(eq=False)
class Answer:
    prompt: list[int]
    most_tokens: int
    end_tokens: list[int]
    sampler: Sampler
    text: Text
    count: int = 0  # of its tokens so far
    reused: int | None = None  # of its prompt's tokens, those that were cached
    error: str = ""


class Piece(NamedTuple):
    """What has been added to one of a request's answers."""

    choice: int
    text: str
    logprobs: list[tuple[int, Logprobs]]  # for each token, if they were asked for
    finish_reason: str | None


class Engine:
    """All but `_choose` and the delivery of outputs runs on the event loop."""

    def __init__(self, model: Any, run: Callable[..., Any], most_open: int) -> None:
        self._manager = Manager(model, run, transformers.GenerationConfig(do_sample=False), choose=self._choose)
        self._most_open, self._ids = most_open, map(str, itertools.count())
        # Each answer, its place in its request, and that one's queue.
        self._open: dict[str, tuple[Answer, int, asyncio.Queue[Any]]] = {}
        self._stopped = ""
        self.most_tokens = self._manager.limits.tokens - self._manager.continuous_batching_config.page_size

    @property
    def failure(self) -> Exception | None:
        """What has ended the engine by itself, such as a lost rank."""
        return self._manager.failure or self._manager.background_thread_status.fatal_error

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        sink: Any = SimpleNamespace(put=lambda output: loop.call_soon_threadsafe(self._deliver, output))
        self._manager.output_router.output_queue = sink
        self._manager.start()

    async def stop(self, why: str) -> None:
        """Open requests get an error. It returns when the running step has ended."""
        self._stopped = why
        for _, _, queue in self._open.values():
            queue.put_nowait(RequestError(why, status=503))
        await asyncio.to_thread(self._manager.stop, hard_stop=True)

    def check_is_running(self) -> None:
        if why := self._stopped or self.failure:
            raise RequestError(str(why), status=503)

    def check_has_room(self, count: int) -> None:
        self.check_is_running()
        if count > self._most_open:
            raise RequestError(f"the request asks for {count} answers, but the queue holds {self._most_open}", "n")
        if len(self._open) + count > self._most_open:
            why = f"the queue is full: it holds {self._most_open} answers; try again later"
            raise RequestError(why, status=429, code="queue_full")

    def submit(self, answers: list[Answer]) -> tuple[AsyncIterator[Piece], Callable[[], None]]:
        """Returns their pieces, and the function that must be called when nobody waits for those any more."""
        self.check_has_room(len(answers))
        queue, ids = asyncio.Queue[Any](), [next(self._ids) for _ in answers]
        for place, (name, answer) in enumerate(zip(ids, answers, strict=True)):
            self._open[name] = answer, place, queue
            options: dict[str, Any] = {"max_new_tokens": answer.most_tokens, "eos_token_id": answer.end_tokens}
            if self._manager.add_request(answer.prompt, request_id=name, streaming=True, **options) is None:
                queue.put_nowait(RequestError("the server is stopping", status=503))

        def close() -> None:
            for name in ids:
                self._cancel(name)
            queue.put_nowait(RequestError("the client has hung up", status=499))

        return self._pieces(queue, len(answers)), close

    async def _pieces(self, queue: asyncio.Queue[Any], unfinished: int) -> AsyncIterator[Piece]:
        while unfinished:
            if isinstance(piece := await queue.get(), RequestError):
                raise piece
            unfinished -= piece.finish_reason is not None
            yield piece

    def _cancel(self, name: str) -> None:
        if self._open.pop(name, None):
            self._manager.cancel_request(name)

    def _choose(self, state: Any, logits: Tensor) -> int:
        if not (found := self._open.get(state.request_id)):
            return 0  # it is cancelled from the next step on
        answer, tokens = found[0], state.initial_tokens + state.generated_tokens
        if answer.reused is None:
            answer.reused = self._manager.reused_tokens(state)
        try:
            return answer.sampler.choose(tokens, len(tokens) - len(answer.prompt), logits)
        except RuntimeError as error:  # logits that are not finite must not end the other answers
            answer.error = f"no token could be drawn: {error}"
            return 0

    def _deliver(self, output: Any) -> None:
        if not (found := self._open.get(output.request_id)):
            return
        answer, place, queue = found
        if error := output.error or answer.error:
            self._cancel(output.request_id)
            return queue.put_nowait(RequestError(error, status=503 if self.failure else 500))
        text, logprobs, reason = "", [], None
        for token in output.generated_tokens[answer.count :]:
            answer.count += 1
            if token in answer.end_tokens:
                reason = "stop"
                break
            text += answer.text.add(token)
            logprobs += [(token, each) for each in answer.sampler.logprobs[answer.count - 1 : answer.count]]
        if reason or answer.text.is_stopped or output.is_finished():
            self._cancel(output.request_id)
            text += answer.text.finish(is_whole=reason is not None)
            reason = "tool_calls" if answer.text.calls else "stop" if reason or answer.text.is_stopped else "length"
        if text or logprobs or reason:
            queue.put_nowait(Piece(place, text, logprobs, reason))

"""The routes, and the server's life."""

import asyncio
import dataclasses
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from openai.types import Model
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flashcomm.serve import fields
from flashcomm.serve.engine import Engine
from flashcomm.serve.fields import RequestError
from flashcomm.serve.prompts import Prompts
from flashcomm.serve.replies import ChatReply, Reply

LARGEST_BODY = 4 << 20
_FAILING_SECONDS = 1  # after a rank is lost, for which the health check says so before the process ends


@dataclasses.dataclass
class Routes:
    engine: Engine
    prompts: Prompts
    tokenizer: Any
    names: list[str]  # that a request may call the model; the first is listed
    api_key: str | None

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_route("/health", self._health, ["GET"])
        app.add_route("/v1/models", self._models, ["GET"])
        app.add_route("/v1/models/{name:path}", self._models, ["GET"])
        app.add_route("/v1/chat/completions", self._chat, ["POST"])
        app.add_route("/v1/completions", self._completion, ["POST"])
        for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _as_response)
        self._started, self._watchers = int(time.time()), set[asyncio.Task[None]]()
        return app

    async def _health(self, request: Request) -> Response:
        self.engine.check_is_running()
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        model = Model(id=self.names[0], created=self._started, object="model", owned_by="flashcomm").to_dict()
        if name := request.path_params.get("name"):
            self._check_name(name)
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, fields.ChatRequest, self.prompts.of_chat, ChatReply)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(request, fields.CompletionRequest, self.prompts.of_completion, Reply)

    async def _answer(self, request: Request, kind: type[fields.Common], prepare: Any, shape: type[Reply]) -> Response:
        self._check_key(request)
        body = await _read_body(request)
        self.engine.check_has_room(1)
        given = await asyncio.to_thread(fields.read, kind, body)
        self._check_name(given.model)
        answers = await asyncio.to_thread(prepare, given)
        pieces, close = self.engine.submit(answers)
        self._watchers.add(watcher := asyncio.create_task(_close_when_gone(request, close)))
        watcher.add_done_callback(self._watchers.discard)
        reply = shape(given, answers, self.names[0], self.tokenizer)
        if given.stream:
            return StreamingResponse(reply.events(pieces), media_type="text/event-stream")
        return Response(await reply.whole(pieces), media_type="application/json")

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1")
        if self.api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(given, self.api_key.encode())):
            raise RequestError("the API key is wrong or missing", status=401, code="invalid_api_key")

    def _check_name(self, name: str) -> None:
        if name and name.strip().lower() not in map(str.lower, self.names):
            raise RequestError(f"this server has only the model '{self.names[0]}'", "model", 404, "model_not_found")


async def _read_body(request: Request) -> bytes:
    body, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= LARGEST_BODY:
        async for part in request.stream():
            if len(body := body + part) > LARGEST_BODY:
                break
    if max(announced, len(body)) > LARGEST_BODY:
        raise RequestError(f"the body is larger than the limit of {LARGEST_BODY >> 20} MiB", status=413)
    return bytes(body)


async def _close_when_gone(request: Request, close: Callable[[], None]) -> None:
    """The same message comes when the client hangs up, and when its response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        close()


def _as_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path[:200]}", status=error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError(f"the server failed with a {type(error).__name__}", status=500)
    return JSONResponse(error.body, error.status)


class _Server(uvicorn.Server):
    """The engine runs for as long as it does. It ends by itself if the engine fails."""

    engine: Engine
    on_start: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.start()
        await super().startup(sockets)
        self.on_start()

    async def on_tick(self, counter: int) -> bool:
        if self.engine.failure:
            await asyncio.sleep(_FAILING_SECONDS)
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.engine.stop(str(self.engine.failure or "the server is stopping"))
        await super().shutdown(sockets)


def serve(routes: Routes, listener: socket.socket, on_start: Callable[[], None]) -> None:
    """Until a signal, which is then raised again; or until the engine fails, whose error is."""
    server = _Server(uvicorn.Config(routes.app(), log_level="error", lifespan="off", timeout_graceful_shutdown=1))
    server.engine, server.on_start = routes.engine, on_start
    server.run([listener])
    if routes.engine.failure:
        raise RuntimeError(str(routes.engine.failure)) from routes.engine.failure

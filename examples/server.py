"""Streams answers over HTTP from a model on two ranks. It needs Flask.

python examples/server.py [MODEL] [PORT]
curl -N localhost:8000/generate --json '{"prompt": "Why is the sky blue?"}'
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flask import Flask, Response, abort, request
from transformers import AutoTokenizer, TextIteratorStreamer

import flashcomm

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), flashcomm.from_pretrained(NAME, tp=2)
app, workers = Flask(__name__), ThreadPoolExecutor(8)  # requests that overlap take turns, token by token
app.config["MAX_CONTENT_LENGTH"] = 1 << 20


@app.post("/generate")
def generate() -> Response:
    body = request.json if isinstance(request.json, dict) else {}
    prompt, new_tokens = body.get("prompt"), body.get("max_new_tokens", 128)
    if not isinstance(prompt, str) or not isinstance(new_tokens, int):
        abort(400, "send a prompt as text, and max_new_tokens as a whole number")
    inputs: Any = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    if not 0 < new_tokens <= model.config.max_position_embeddings - inputs["input_ids"].shape[1]:
        abort(400, "the prompt and max_new_tokens do not fit the model's context")

    def stream() -> Iterator[str]:
        text, hung_up = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), threading.Event()
        options = {"max_new_tokens": new_tokens, "stopping_criteria": [lambda *_, **__: hung_up.is_set()]}
        job = workers.submit(model.generate, **inputs, **options, streamer=text)
        job.add_done_callback(lambda _: text.on_finalized_text("", stream_end=True))  # even after an error
        try:
            yield from text
            job.result()
        finally:
            hung_up.set()

    return Response(stream(), mimetype="text/plain")


app.run("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 8000)

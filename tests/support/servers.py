"""`flashcomm serve`, as a test starts and reaches it."""

import contextlib
import re

import openai

from callers import wait_until
from commands import Command


@contextlib.contextmanager
def serving(*arguments, folder, key="none", **options):
    """Yields the command, with its `url` and a `client`."""
    server = Command("serve", *arguments, "--port", 0, folder=folder, **options)
    try:
        wait_until(lambda: "Serving" in server.errors or not server.process.is_alive(), 120)
        found = re.search(r"at (http://\S+)/v1", server.errors)
        assert found, server.errors
        server.url = found[1]
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60) as server.client:
            yield server
    finally:
        server.process.kill()


def user(text):
    return [{"role": "user", "content": text}]

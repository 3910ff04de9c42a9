"""examples/server.py, with clients that overlap and hang up."""

import contextlib
import http.client
import json
import runpy
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from callers import children, cpu_seconds, free_port, is_running, wait_until
from chat_model import save_chat_model, text_of, words_after
from commands import EXAMPLES
from flashcomm.ranks import processes
from ranks import FORKSERVER, prepare_fork


def serve(folder, port):
    prepare_fork()
    processes._spawn, sys.argv = processes.Fork, ["server.py", str(folder), port]
    runpy.run_path(EXAMPLES / "server.py", run_name="__main__")


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(port))) == 0


def is_idle(pid):
    before = cpu_seconds(pid)
    time.sleep(0.5)
    return cpu_seconds(pid) == before


def test_clients_overlap_and_hang_up(tmp_path):
    model, port = save_chat_model(tmp_path), free_port()

    @contextlib.contextmanager
    def post(**body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
            client.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
            with client.getresponse() as response:
                yield response

    def ask(word):
        with post(prompt=f"w{word}", max_new_tokens=8) as response:
            return response.read().decode()

    expected = [text_of(words_after(model, [4, word, 5], 8)) for word in range(10, 13)]
    server = FORKSERVER.Process(target=serve, args=(tmp_path, port))
    server.start()
    try:
        wait_until(lambda: is_listening(port) or not server.is_alive())
        rank, other = children(server.pid)
        with post(prompt="w7", max_new_tokens=50000) as endless, ThreadPoolExecutor(3) as pool:
            assert endless.read(1) == b"w"
            assert list(pool.map(ask, range(10, 13))) == expected
        wait_until(lambda: is_idle(rank), 20)  # nobody is left to read the endless answer
        for mistake in ({"prompt": 7}, {"prompt": "w7", "max_new_tokens": 60000}):
            with post(**mistake) as response:
                assert response.status == 400
        assert ask(10) == expected[0]
    finally:
        server.kill()
        server.join()
    wait_until(lambda: not is_running(rank) and not is_running(other))

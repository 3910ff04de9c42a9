"""`flashcomm serve` on two local ranks: eight clients against one, and one against plain `generate`.

    python benchmarks/serve.py [--shapes 1B] [--requests 2000]

The models are those of decode.py. A rate counts a request's whole time, its short prompt included. With --requests, it
then sends that many, and prints the memory of the server and its ranks as it goes.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contenders
import tokenizers
import transformers
from decode import parse_options
from rounds import check_logits, ratio_of
from shapes import SHAPES, config_of
from table import BATCH, Result, table

from checkpoints import write_random_model

PROMPT, NEW_TOKENS = 8, 64
_prompts = itertools.count(1)


def write_tokenizer(folder: Path) -> None:
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(config_of(folder)["vocab_size"])}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def complete(url: str, new_tokens: int) -> None:
    """Streams an answer to a prompt that no cache has."""
    fields = {"prompt": [next(_prompts)] * PROMPT, "max_tokens": new_tokens, "ignore_eos": True, "stream": True}
    body = json.dumps(fields | {"temperature": 0, "stream_options": {"include_usage": True}}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/completions", body) as events:
        usage = json.loads(events.read().split(b"data: ")[-2])["usage"]
    if (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) != (new_tokens, 0):
        raise RuntimeError(f"the server's answer was not what was to be timed: {usage}")


def rate(url: str, clients: int, requests: int, new_tokens: int = NEW_TOKENS) -> float:
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(complete, [url] * requests, [new_tokens] * requests))
        return requests * new_tokens / (time.perf_counter() - start)


def megabytes(pid: int) -> list[int]:
    pids = [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    return [int(Path(f"/proc/{each}/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10 for each in pids]


def measure(shape: str, args: argparse.Namespace) -> Iterator[Result]:
    write_random_model(folder := args.folder / shape, SHAPES[shape].config)
    write_tokenizer(folder)
    command = [sys.executable, "-m", "flashcomm", "serve", str(folder), "--tp", "2", "--port", "0"]
    with (
        contenders.ranks("generate", folder, 2) as plain,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+/v1", line)))
            check_logits(plain, folder, "bf16")
            rate(url, BATCH, BATCH, 2)
            many, one, alone = [], [], []
            for _ in range(args.rounds):
                many.append(rate(url, BATCH, BATCH))
                one.append(rate(url, 1, 1))
                alone.append(NEW_TOKENS / plain.seconds("whole", PROMPT, NEW_TOKENS))
            print(f"{shape}: {statistics.median(one):.1f} tokens/s for one client", flush=True)
            yield ratio_of("clients", shape, many, one, "tokens/s")
            yield ratio_of("client", shape, one, alone, "tokens/s")
            for part in range(1, 5) if args.requests else ():
                rate(url, BATCH, args.requests // 4, 2)
                print(f"after {part * args.requests // 4} requests: {megabytes(server.pid)} MiB", flush=True)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=0, metavar="N")
    args = parse_options(parser, rounds=5, shapes=("1B",))
    print("", *table([result for shape in args.shapes for result in measure(shape, args)]), sep="\n")


if __name__ == "__main__":
    main()

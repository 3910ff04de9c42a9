"""One rank of flashcomm as a peer of `decode.py`. It uses only public names, so any installation can run it.

    python benchmarks/rank_peer.py FOLDER_OR_GGUF STORE RANK RANKS [QUANTIZATION]

It prints a line when the model is loaded. Each line of its input then names a method of `Rank` and its whole-number
arguments, and is answered by a line of JSON.
"""

import copy
import dataclasses
import importlib
import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from shapes import CHECKED_PROMPT, CHECKED_TOKENS, compared_logits, config_of, prompts
from torch import Tensor
from torch.utils._pytree import tree_leaves

import flashcomm

Run = Callable[[int, int], tuple[float, float]]  # from a prompt's length and the new tokens, what `timed` returns


class Arrivals(list[float]):
    """A streamer that notes the time of the prompt, and of each token."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def prompt_for(model: Any, batch: int, length: int) -> Tensor:
    return torch.tensor(prompts(model.config.vocab_size, batch, length))


def generate(model: Any, ids: Tensor, new_tokens: int, **options: Any) -> Any:
    # An end token that never comes. `min_new_tokens` would add two passes over the vocabulary to every step.
    length = {"max_new_tokens": new_tokens, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **length, **options)


def timed(model: Any, ids: Tensor, new_tokens: int, **options: Any) -> tuple[float, float]:
    """The seconds to the first token, and the mean of those for each later one."""
    generate(model, ids, new_tokens, streamer=(times := Arrivals()), **options)
    return times[1] - times[0], (times[-1] - times[1]) / max(new_tokens - 1, 1)


def generating(model: Any) -> Run:
    """`model` is None on a rank that sits this variant out."""
    return lambda prompt, new: timed(model, prompt_for(model, 1, prompt), new) if model else (0, 0)


def status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def library_bytes() -> int:
    """The resident pages of shared libraries, which grow as more of their code runs."""
    mappings = re.findall(r"\.so[.\d]*\n(?:.*\n)+?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, mappings))


def tensor_bytes(tree: Any) -> int:
    return sum({leaf.data_ptr(): leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}.values())


class Rank:
    def __init__(self, folder: Path, quantization: str | None = None) -> None:
        getattr(
            transformers, config_of(folder if folder.is_dir() else folder.parent)["architectures"][0]
        )  # its imports are part of the interpreter
        if folder.is_file():
            importlib.import_module("gguf")
        self._interpreter = status_bytes("VmRSS") - library_bytes()
        config = dataclasses.replace(flashcomm.Config.from_env(), quantization=quantization)
        self._model = flashcomm.from_pretrained(folder, config=config)
        self._prefilled: dict[tuple[int, int], Any] = {}

    def logits(self) -> list[list[float]]:
        """After a prompt, and after each of a few decode steps."""
        ids, cache, rows = prompt_for(self._model, 1, CHECKED_TOKENS), None, []
        for part in ids.tensor_split(list(range(CHECKED_PROMPT, CHECKED_TOKENS)), dim=1):
            output = self._model(part, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            rows.append(output.logits[0, -1, compared_logits(self._model.config.vocab_size)].tolist())
        return rows

    def backend(self) -> str:
        return next(iter(flashcomm.explain(self._model, (1, 1)).routes.values())).backend

    def shares(self) -> Sequence[int]:
        return flashcomm.explain(self._model).shares

    def prefill(self, prompt: int) -> float:
        return generating(self._model)(prompt, 1)[0]

    def decode(self, prompt: int, steps: int) -> float:
        return generating(self._model)(prompt, steps + 1)[1]

    def whole(self, prompt: int, new_tokens: int) -> float:
        start = time.perf_counter()
        generate(self._model, prompt_for(self._model, 1, prompt), new_tokens)
        return time.perf_counter() - start

    def resume(self, batch: int, prompt: int, steps: int) -> float:
        """As `decode`, but it prefills only the first time, and goes on from a copy of that cache."""
        if (batch, prompt) not in self._prefilled:
            ids = prompt_for(self._model, batch, prompt)
            self._prefilled[batch, prompt] = generate(self._model, ids, 1, return_dict_in_generate=True)
        start = self._prefilled[batch, prompt]
        return timed(self._model, start.sequences, steps + 1, past_key_values=copy.deepcopy(start.past_key_values))[1]

    def step(self, tokens: int, repeats: int) -> float:
        """A forward pass of this many tokens on a short cache, with the logits of all, as when a draft is checked."""
        ids = prompt_for(self._model, 1, CHECKED_PROMPT + tokens)
        cache, start = self._model(ids[:, :CHECKED_PROMPT]).past_key_values, time.perf_counter()
        for _ in range(repeats):
            self._model(ids[:, CHECKED_PROMPT:], past_key_values=cache)
            cache.crop(-tokens)
        return (time.perf_counter() - start) / repeats

    def memory(self, prompt: int, steps: int) -> dict[str, int]:
        """In bytes. The peak is that of the process's whole life, so it covers loading."""
        output = generate(self._model, prompt_for(self._model, 1, prompt), steps + 1, return_dict_in_generate=True)
        peak, states = status_bytes("VmHWM"), ("keys", "values", "conv_states", "recurrent_states")
        cache = [getattr(layer, name, None) for layer in output.past_key_values.layers for name in states]
        return {
            "peak": peak,
            "interpreter": self._interpreter + library_bytes(),
            "weights": tensor_bytes(list(self._model.state_dict().values())),
            "cache": tensor_bytes(cache),
        }


def main() -> None:
    folder, store, rank, ranks, *quantization = sys.argv[1:]
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # older releases know no other name
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(ranks))
    own = Rank(Path(folder), *quantization)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *numbers = line.split()
        print(json.dumps(getattr(own, method)(*map(int, numbers))), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

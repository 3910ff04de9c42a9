"""llama.cpp as a peer of `decode.py` and `hosts.py`, in a process of its own. `make bench` builds it.

    python benchmarks/llama_cpp_peer.py FOLDER TYPE [ENDPOINT...]
    python benchmarks/llama_cpp_peer.py write FOLDER TYPE...
    python benchmarks/llama_cpp_peer.py serve ENDPOINT

It converts the checkpoint in FOLDER to GGUF, once, and prints a line when that is loaded. Each line of its input then
names a method of `Model` and its arguments, and is answered by a line of JSON. Like llama-bench, it times the model
alone: the tokens are given, and nothing is sampled. It has a thread for each core that it may use. With endpoints it
splits each tensor among those RPC servers. A server accepts anyone's commands, so run it only inside a network
namespace.
"""

import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import conversion
import gguf
import llama_cpp as llama
import numpy as np
from shapes import CHECKED_PROMPT, CHECKED_TOKENS, compared_logits, config_of, prompts

TYPES = {"F16": None, **{kind: getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}") for kind in ("Q8_0", "Q4_0", "Q4_K_M")}}
ATTENTION = {"flash": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, "plain": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED}
THREADS = len(os.sched_getaffinity(0))
ROOM = 256  # for the tokens after a prompt


def convert(folder: Path, path: Path) -> None:
    """To F16, with llama.cpp's own converter. A model of Llama 3's vocabulary gets its tokenizer, and others none."""
    config, vocabulary = config_of(folder), Path(conversion.__file__).parents[1] / "models/ggml-vocab-llama-bpe.gguf"

    def set_vocab(converter: Any) -> None:
        if config["vocab_size"] != 128256:
            converter.gguf_writer.add_vocab_size(config["vocab_size"])
            return converter._set_vocab_none()
        for name, field in gguf.GGUFReader(vocabulary).fields.items():
            if name.startswith("tokenizer."):
                converter.gguf_writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])

    base = conversion.get_model_class(config["architectures"][0])
    kind = type("Converter", (base,), {"model_arch": base.model_arch, "set_vocab": set_vocab})
    kind(folder, gguf.LlamaFileType.MOSTLY_F16, path).write()


def stored(folder: Path, kind: str) -> Path:
    path, partial = folder / f"{kind}.gguf", folder / "partial.gguf"
    if not path.exists():
        if TYPES[kind] is None:
            convert(folder, partial)
        else:
            options = llama.llama_model_quantize_default_params()
            options.ftype, options.nthread = TYPES[kind], THREADS
            if llama.llama_model_quantize(bytes(stored(folder, "F16")), bytes(partial), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not quantise to {kind}")
        partial.rename(path)
    return path


def ggml(name: str, *args: Any) -> ctypes.c_void_p:
    """Calls a function that the Python bindings leave out."""
    function = getattr(llama.llama_cpp._lib, "ggml_backend_" + name)
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*args))


def serve(endpoint: str) -> None:
    print(json.dumps("ready"), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # it logs every connection
    cpu, one = ggml("dev_by_name", b"CPU"), ctypes.c_size_t(1)
    ggml("rpc_start_server", endpoint.encode(), None, ctypes.c_size_t(THREADS), one, ctypes.byref(cpu))


def seconds_of(context: Any, tokens: Sequence[int]) -> float:
    ids = (llama.llama_token * len(tokens))(*tokens)
    start = time.perf_counter()
    if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
        raise RuntimeError("llama.cpp could not decode")
    llama.llama_synchronize(context)
    return time.perf_counter() - start


class Model:
    """It answers the requests of rank_peer.py's `Rank`, each of which may end in a key of `ATTENTION`."""

    def __init__(self, folder: Path, kind: str, is_split: bool) -> None:
        placement = llama.llama_model_default_params()
        placement.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file would lie on small pages
        if is_split:
            placement.split_mode = llama.LLAMA_SPLIT_MODE_TENSOR
        self._model = llama.llama_model_load_from_file(bytes(stored(folder, kind)), placement)
        self._vocabulary = config_of(folder)["vocab_size"]
        self._contexts: dict[tuple[int, str], Any] = {}

    def logits(self) -> list[list[float]]:
        context, ids, rows = self._context(CHECKED_PROMPT, "flash", 0), self._prompt(CHECKED_TOKENS), []
        for part in (ids[:CHECKED_PROMPT], *([token] for token in ids[CHECKED_PROMPT:])):
            seconds_of(context, part)
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (self._vocabulary,))
            rows.append(logits[compared_logits(self._vocabulary)].tolist())
        return rows

    def generate(self, prompt: int, steps: int, attention: str = "flash") -> tuple[float, float]:
        """The seconds of the prefill, and of a step."""
        context = self._context(prompt, attention, 0)
        return seconds_of(context, self._prompt(prompt)), self._step(context, steps) if steps else 0

    def prefill(self, prompt: int, attention: str) -> float:
        return self.generate(prompt, 0, attention)[0]

    def decode(self, prompt: int, steps: int, attention: str) -> float:
        return self.resume(1, prompt, steps, attention)

    def resume(self, batch: int, prompt: int, steps: int, attention: str) -> float:
        if batch != 1:
            raise ValueError(f"the batch is {batch}, but llama.cpp is timed on one sequence")
        if (prompt, attention) not in self._contexts:
            self.generate(prompt, 0, attention)
        context = self._context(prompt, attention, prompt)
        seconds_of(context, [1])  # as on our side, the first token's time is left out
        return self._step(context, steps)

    def _prompt(self, length: int) -> list[int]:
        return prompts(self._vocabulary, 1, length)[0]

    def _step(self, context: Any, steps: int) -> float:
        return statistics.mean(seconds_of(context, [token]) for token in self._prompt(steps))

    def _context(self, prompt: int, attention: str, kept: int) -> Any:
        """The one for such prompts, with its cache cut to `kept` tokens."""
        if (prompt, attention) not in self._contexts:
            options = llama.llama_context_default_params()
            options.n_ctx = options.n_batch = prompt + ROOM
            options.n_threads = options.n_threads_batch = THREADS
            options.flash_attn_type = ATTENTION[attention]
            self._contexts[prompt, attention] = llama.llama_init_from_model(self._model, options)
        context = self._contexts[prompt, attention]
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, kept, -1)
        return context


def main() -> None:
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    first, second, *endpoints = sys.argv[1:]
    if first == "serve":
        return serve(second)
    if first == "write":
        return print(json.dumps([str(stored(Path(second), kind)) for kind in endpoints]), flush=True)
    for endpoint in endpoints:
        ggml("register", ggml("rpc_add_server", endpoint.encode()))
    model = Model(Path(first), second, bool(endpoints))
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *words = line.split()
        print(json.dumps(getattr(model, method)(*(int(w) if w.isdecimal() else w for w in words))), flush=True)


if __name__ == "__main__":
    main()

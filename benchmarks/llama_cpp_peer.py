"""llama.cpp as a peer of `decode.py`, in a process of its own. `make bench` builds it.

    python benchmarks/llama_cpp_peer.py FOLDER [ENDPOINT...]
    python benchmarks/llama_cpp_peer.py serve ENDPOINT

It writes random GGUF models of the shape in FOLDER/config.json, and prints a line when they are loaded. For each line
"TYPE PROMPT NEW_TOKENS" on its input it then prints the seconds of the prefill, and of a decode step. Like
llama-bench, it times the model alone: the tokens are given, and nothing is sampled. It has a thread for each core
that it may use. With endpoints it loads only Q8_0, and splits each tensor among those RPC servers. A server accepts
anyone's commands, so run it only inside a network namespace.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

TYPES = {"F16": None, "Q8_0": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama.LLAMA_FTYPE_MOSTLY_Q4_0}
CONTEXT, THREADS = 1024, len(os.sched_getaffinity(0))


def write_random_model(path: Path, config: dict[str, Any]) -> None:
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(width)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    block = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden), "attn_norm": (hidden,)}
    block |= {"attn_output": (hidden, queries), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    block |= {"ffn_down": (hidden, inner), "ffn_norm": (hidden,)}
    shapes = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}  # the head is tied
    shapes |= {f"blk.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in block.items()}
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(np.float16)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.resize(noise, shape) if len(shape) > 1 else np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stored(folder: Path, kind: str) -> Path:
    path, partial = folder / f"{kind}.gguf", folder / "partial.gguf"
    if not path.exists():
        if TYPES[kind] is None:
            write_random_model(partial, json.loads((folder / "config.json").read_text()))
        else:
            options = llama.llama_model_quantize_default_params()
            options.ftype, options.nthread = TYPES[kind], THREADS
            if llama.llama_model_quantize(bytes(stored(folder, "F16")), bytes(partial), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not quantise to {kind}")
        partial.rename(path)
    return path


def load(path: Path, is_split: bool) -> Any:
    placement, options = llama.llama_model_default_params(), llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, THREADS, THREADS
    if is_split:
        placement.split_mode = llama.LLAMA_SPLIT_MODE_TENSOR
    return llama.llama_init_from_model(llama.llama_model_load_from_file(bytes(path), placement), options)


def ggml(name: str, *args: Any) -> ctypes.c_void_p:
    """Calls a function that the Python bindings leave out."""
    function = getattr(llama.llama_cpp._lib, "ggml_backend_" + name)
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*args))


def serve(endpoint: str) -> None:
    print("ready", flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # it logs every connection
    cpu, one = ggml("dev_by_name", b"CPU"), ctypes.c_size_t(1)
    ggml("rpc_start_server", endpoint.encode(), None, ctypes.c_size_t(THREADS), one, ctypes.byref(cpu))


def seconds_of(context: Any, tokens: int) -> float:
    ids = (llama.llama_token * tokens)(*range(tokens))
    start = time.perf_counter()
    if llama.llama_decode(context, llama.llama_batch_get_one(ids, tokens)):
        raise RuntimeError("llama.cpp could not decode")
    llama.llama_synchronize(context)
    return time.perf_counter() - start


def main() -> None:
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    folder, *endpoints = sys.argv[1:]
    if folder == "serve":
        return serve(*endpoints)
    for endpoint in endpoints:
        ggml("register", ggml("rpc_add_server", endpoint.encode()))
    contexts = {kind: load(stored(Path(folder), kind), bool(endpoints)) for kind in (["Q8_0"] if endpoints else TYPES)}
    print("ready", flush=True)
    for line in sys.stdin:
        kind, prompt, new_tokens = line.split()
        llama.llama_memory_clear(llama.llama_get_memory(contexts[kind]), False)
        prefill = seconds_of(contexts[kind], int(prompt))
        steps = [seconds_of(contexts[kind], 1) for _ in range(int(new_tokens) - 1)]
        print(prefill, sum(steps) / max(len(steps), 1), flush=True)


if __name__ == "__main__":
    main()

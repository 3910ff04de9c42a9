"""SmolLM2 through `generate`: flashcomm on two ranks against plain transformers on one thread, interleaved."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

import flashcomm
from flashcomm.cli.launch import run_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
ROUNDS = 7


def seconds(model: Any, prompt_tokens: int, new_tokens: int) -> float:
    ids = torch.arange(100, 100 + prompt_tokens)[None]
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=new_tokens, max_new_tokens=new_tokens)
    return time.perf_counter() - start


def compare() -> dict[str, list[tuple[float, float]]]:
    torch.set_num_threads(1)
    models = {
        f"flashcomm, FC1 {fc1}": flashcomm.from_pretrained(MODEL, config=flashcomm.Config(fc1=fc1), dtype="float32")
        for fc1 in ("off", "on")
    }
    models["transformers"] = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    for _ in range(ROUNDS + 1):
        for name, model in models.items():
            dist.barrier()
            if name != "transformers" or dist.get_rank() == 0:
                with torch.inference_mode():
                    decode = NEW_TOKENS / (seconds(model, 16, NEW_TOKENS + 1) - seconds(model, 16, 1))
                    results[name].append((decode, seconds(model, 512, 1)))
    dist.barrier()
    return results


if __name__ == "__main__":
    for contender, rounds in run_ranks(2, "cpu", compare).items():
        speed, prefill = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
        print(f"{contender:<20} decode {speed:5.1f} tokens/s   prefill of 512 {prefill * 1e3:5.0f} ms")

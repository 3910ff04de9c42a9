"""Counts what the host asks of an NPU for a prefill and for a decode step, on the stand-in for CANN.

    tests/ascend/python -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/host_counts.py

It prints the counts of docs/graphs.md. The models are narrow, since the stand-in computes on the host: launches and
synchronisations depend on a model's depth, and not on its width.
"""

import argparse
import copy
import os
from typing import Any

import torch
import torch.distributed as dist
import transformers

import flashcomm
from counts import Recorder

COMMON = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "eos_token_id": 2, "pad_token_id": 0}
COMMON |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
LINEAR |= {"linear_value_head_dim": 16}
MODELS = {"Qwen3": ("qwen3", {}), "Qwen3-MoE": ("qwen3_moe", EXPERTS), "Qwen3.5": ("qwen3_5_text", LINEAR)}
NEW_TOKENS = 4


def count(model: Any, prompt: torch.Tensor) -> list[int]:
    """The columns of one row, from the second of two like calls, so that set-up and capture are left out."""
    recorder = Recorder(dist.get_world_size())
    for _ in range(2):
        recorder.restart()
        tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, logits_processor=[recorder])
    if tokens.shape[1] != prompt.shape[1] + NEW_TOKENS:
        raise RuntimeError("the model stopped early")
    step, prefill = recorder.counts(-1), recorder.counts(-NEW_TOKENS)
    return [number for launches, *others in (step, prefill) for number in (launches.total(), *others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64, help="of the prompt")
    args = parser.parse_args()
    torch.get_device_module("npu").set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")

    def show(*cells: object) -> None:
        if dist.get_rank() == 0:
            print("|", " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells), "|")

    columns = ["launches", "syncs", "bytes to the device", "bytes to other ranks"]
    show("Model", "Run by", *(f"{phase}: {column}" for phase in ("Step", "Prefill") for column in columns))
    show("---", "---", *["---:"] * 2 * len(columns))
    for name in args.models:
        model_type, sizes = MODELS[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **COMMON, **sizes, num_hidden_layers=args.layers)
        whole = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        prompt = torch.randint(3, config.vocab_size, (1, args.tokens)).to("npu")
        if dist.get_rank() == 0:
            show(name, "transformers, one device", *count(copy.deepcopy(whole).to("npu"), prompt))
        for graph, title in (("off", "flashcomm, eager"), ("on", "flashcomm, captured")):
            settings = flashcomm.Config(fc1_min_tokens=args.tokens, graph=graph)
            show(name, title, *count(flashcomm.parallelize(copy.deepcopy(whole), config=settings).to("npu"), prompt))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

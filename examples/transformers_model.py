"""A transformers model in three lines.

torchrun --nproc-per-node 2 examples/transformers_model.py
"""

import torch.distributed as dist
from transformers import AutoTokenizer

import flashcomm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)

dist.init_process_group("gloo")
model = flashcomm.from_pretrained(NAME)
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=8)

if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0]))
dist.destroy_process_group()

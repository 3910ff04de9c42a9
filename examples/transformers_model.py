"""A transformers model on two ranks. It starts the second itself, or joins those of a launcher.

python examples/transformers_model.py
"""

from transformers import AutoTokenizer

import flashcomm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)

model = flashcomm.from_pretrained(NAME, tp=2)
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=8)
print(tokenizer.decode(tokens[0]))

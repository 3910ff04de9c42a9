"""The real model, the prompts and the options with which the tests generate."""

import torch

from tiny_models import token_ids

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 1.5, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "penalties": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "no cache": {"use_cache": False},
    "static cache, chunked": {"cache_implementation": "static", "prefill_chunk_size": 3},
}

IDS = token_ids(2, 7)
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def assert_generates_alike(model, whole, ids=IDS, **options):
    results = []
    for each in (model, whole):
        torch.manual_seed(3)
        tokens = each.generate(ids.to(each.device), **{"max_new_tokens": 6, **options})
        results.append((tokens.tolist(), torch.rand(1).item()))
    assert results[0] == results[1]

"""An attention mask with a slice for each head, as ALiBi's slopes make one."""

import copy

import pytest
import torch

import flashcomm
from flashcomm import Config
from ranks import shm
from tiny_models import assert_matches, tiny, token_ids


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_mask_for_each_head(tp, family, implementation):
    whole, ids = tiny(family, attn_implementation=implementation, use_sliding_window=False), token_ids(1, 12)
    slopes, distance = (
        0.5 ** torch.arange(whole.config.num_attention_heads),
        torch.arange(12) - torch.arange(12)[:, None],
    )
    mask = (slopes[:, None, None] * distance).masked_fill(distance > 0, -torch.inf)[None]
    for fc1 in ("on", "off"):
        model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1=fc1))
        assert_matches(model(ids, attention_mask=mask).logits, whole(ids, attention_mask=mask).logits)

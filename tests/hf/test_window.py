"""A cache's keys stay where they are while a window slides over them, and while they grow."""

import pytest
import torch

from model_pairs import pair
from ranks import shm
from tiny_models import CACHE, assert_matches, token_ids


@pytest.mark.on(shm(2))
def test_a_window_turns_its_ring_and_is_never_copied(tp):
    whole, model = pair("qwen2", tp, "off", head_dim=64)  # full attention, and then a window
    ids = token_ids(2, 700)
    cache, logits, buffers = model(ids[:, :2])[CACHE], [], []
    for position in range(2, 700):
        logits.append(model(ids[:, position : position + 1], **{CACHE: cache}).logits)
        buffers.append([(layer.keys.untyped_storage()._cdata, layer.keys.stride(1)) for layer in cache.layers])
    held = cache.layers[1].keys.untyped_storage()
    model(ids[:, :1], **{CACHE: cache})
    assert cache.layers[1].keys.untyped_storage()._cdata != held._cdata  # what somebody holds is not written to
    assert_matches(torch.cat(logits, 1), whole(ids).logits[:, 2:])
    full, window = (set(each) for each in zip(*buffers, strict=True))
    assert (len(window), len(full)) == (1, 3)  # the full one has doubled twice
    assert cache.layers[1].keys.untyped_storage().nbytes() < cache.layers[0].keys.nbytes / 2

"""Where a rank's weights lie in the CPU's memory, by the kernel's own account."""

import copy
import gc
import io
import re
from pathlib import Path

import pytest
import torch

import flashcomm
from callers import status_bytes
from flashcomm import Config
from ranks import shm
from tiny_models import tiny, token_ids

HUGE_PAGE = 2 << 20
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "vocab_size": 2001, "num_hidden_layers": 4}


def mappings_that_ask_for_huge_pages():
    entries = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return [range(int(start, 16), int(stop, 16)) for start, stop, flags in entries if " hg" in flags]


def assert_packed_on_huge_pages(model):
    weights = [each for each in model.parameters() if each.nbytes >= 1 << 17]
    mappings, pages = mappings_that_ask_for_huge_pages(), set()
    for weight in weights:
        first, last = weight.data_ptr() // HUGE_PAGE, (weight.data_ptr() + weight.nbytes - 1) // HUGE_PAGE
        pages |= set(range(first, last + 1))
        assert weight.untyped_storage().nbytes() == weight.nbytes
    assert len(weights) >= 10
    assert all(
        any(page * HUGE_PAGE in span and (page + 1) * HUGE_PAGE - 1 in span for span in mappings) for page in pages
    )
    assert len(pages) <= sum(weight.nbytes for weight in weights) / HUGE_PAGE + 4  # the ends of two mappings


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny("llama", **SIZES).save_pretrained(root / "llama")
    tiny("qwen3_moe", **SIZES, moe_intermediate_size=300).save_pretrained(root / "qwen3_moe")
    return root


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages")
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("quantization", [None, "w8a8_dynamic"])
def test_small_weights_lie_side_by_side_on_huge_pages(tp, saved, quantization):
    config = Config(quantization=quantization)
    for load in (
        lambda: flashcomm.from_pretrained(saved / "llama", config=config),
        lambda: flashcomm.from_pretrained(saved / "qwen3_moe", config=config),
        lambda: flashcomm.parallelize(tiny("llama", **SIZES), config=config, plan={"layers.0.mlp": "replicate"}),
    ):
        gc.collect()
        assert_packed_on_huge_pages(load())


@pytest.mark.on(shm(2))
def test_the_weights_are_saved_copied_and_freed_like_any_others(tp, saved):
    model, ids, file = flashcomm.from_pretrained(saved / "llama"), token_ids(1, 5), io.BytesIO()
    size = sum(each.nbytes for each in model.parameters())
    torch.save(model.state_dict(), file)
    assert size < file.tell() < 1.01 * size
    expected, twin, kept = model(ids).logits, copy.deepcopy(model), model.lm_head.weight
    before = status_bytes("VmRSS")
    del model
    gc.collect()
    assert before - status_bytes("VmRSS") > 0.9 * (size - kept.nbytes)
    assert torch.equal(kept, twin.lm_head.weight)
    assert torch.equal(twin(ids).logits, expected)

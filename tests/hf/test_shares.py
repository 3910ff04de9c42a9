"""Unequal shares: given, measured, and fitted to memory; and states that were saved under others."""

import copy
import itertools
import json
import mmap
import os
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import flashcomm
from flashcomm import ColumnParallelLinear, Config, RowParallelLinear
from flashcomm.hf import shares
from flashcomm.hf.loading.checkpoint import read_headers
from flashcomm.hf.loading.disk import reading_no_further
from flashcomm.layers.partition import Partition
from flashcomm.ranks import capacity
from packed_models import assert_near, calm
from ranks import on_hosts, shm
from tiny_models import CONFIGS, assert_matches, tiny, token_ids

IDS = token_ids(2, 13)
STATES = Path(__file__).parents[1] / "support/data/states"


@pytest.mark.parametrize("text", ["3,1", " 6 : 2 ", "(3, 1)", "\ufeff'0.75, .25'", (3, 1), [1.5, 0.5]])
def test_shares_as_people_type_them(text):
    assert Config(shares=text).shares == (3, 1)


@pytest.mark.parametrize("text", ["3,0", "-1,2", "fast", "1,,2", "nan,1"])
def test_wrong_shares_are_named(text):
    with pytest.raises(ValueError, match="must be auto, even, or a number above 0 for each rank"):
        Config(shares=text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=6), st.integers(6, 20000))
def test_features_are_dealt_in_proportion_and_none_is_empty(parts, total):
    spans = Partition(0, tuple(parts)).features(total).spans
    assert list(itertools.chain(*spans)) == list(range(total))
    assert all(
        len(span) > 0 and abs(len(span) - total * part / sum(parts)) <= 32 * len(parts)
        for span, part in zip(spans, parts, strict=True)
    )


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", CONFIGS)
def test_every_block_is_dealt_unevenly(tp, family):
    whole, ep_size = tiny(family), 3 if family == "qwen3_moe" else 1
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(shares=(5, 1, 2), ep_size=ep_size))
    assert_matches(model(IDS).logits, whole(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=3), whole.generate(IDS, max_new_tokens=3))
    first, second, third = tp.gather(shares.weight_bytes(model))
    assert first > third > second
    assert "shares: 62%, 12%, 25%" in str(flashcomm.explain(model))


@pytest.mark.on(shm(2))
def test_layers_take_shares_and_refuse_a_state_of_others(tp):
    torch.manual_seed(0)
    up, down, x, config = nn.Linear(6, 12), nn.Linear(12, 5), torch.randn(3, 6), Config(shares=(3, 1))
    split = ColumnParallelLinear.from_linear(up, config=config), RowParallelLinear.from_linear(down, config=config)
    assert split[0].shard_sizes == [9, 3]
    assert_matches(split[1](split[0](x)), down(up(x)))
    with pytest.raises(RuntimeError, match=r"saved with the shares \(1, 1\).*Config\(shares=\(1, 1\)\)"):
        split[0].load_state_dict(ColumnParallelLinear.from_linear(up).state_dict())
    with pytest.raises(ValueError, match="a number for each of the 2 ranks"):
        flashcomm.parallelize(tiny("llama"), config=Config(shares=(1, 2, 3)))


def measuring(tp, *speeds):
    return mock.patch.object(capacity, "read_speed", return_value=speeds[tp.rank] * 1e9)


@pytest.mark.on(shm(3) + on_hosts("011"))
def test_speed_decides_across_hosts_or_when_asked(tp):
    def dealt(speeds, **options):
        with measuring(tp, *speeds):
            return flashcomm.explain(flashcomm.parallelize(tiny("llama"), config=Config(**options))).shares

    assert dealt([20, 10, 10]) == ((2, 1, 1) if tp.hosts else (1, 1, 1))
    assert dealt([20, 10.5, 9.5], shares="auto") == (2, 1, 1)
    assert dealt([10, 11, 9.7], shares="auto") == dealt([20, 10, 10], shares="even") == (1, 1, 1)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("name", ["llama_w8a8", "qwen3_5_moe_text", "qwen3_5_moe_text_w8a8_ep2"])
def test_a_released_state_opens_whatever_was_measured(tp, name):
    saved = torch.load(STATES / f"{name}.pt")
    config = transformers.AutoConfig.for_model(**saved["model_config"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    with measuring(tp, 3, 1):
        flashcomm.parallelize(model, config=Config(**saved["flashcomm_config"], shares="auto"))
    assert flashcomm.explain(model).shares == (3, 1)
    model.load_state_dict(dict(saved["states"][tp.rank]))
    assert_matches(model(saved["input_ids"]).logits, saved["logits"], 2e-2 if "w8a8" in name else 2e-4)


@pytest.mark.on(shm(2))
def test_a_loaded_model_is_dealt_anew_with_its_hooks(tp, tmp_path):
    folder, calls = tp.gather(tmp_path / "model")[0], []
    if tp.rank == 0:
        calm("llama").save_pretrained(folder)
    tp.gather(None)
    models = []
    for speeds in ((1, 2), (3, 1)):
        with measuring(tp, *speeds):
            models.append(flashcomm.from_pretrained(folder, config=Config(shares="auto", quantization="int4")))
    source, model = models
    source.model.norm.weight.mul_(2)
    model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    state = source.state_dict()
    with pytest.raises(RuntimeError, match="only from a whole state"):
        model.load_state_dict({name: each for name, each in state.items() if name != "model.norm.weight"}, strict=False)
    model.load_state_dict({"model.norm.weight": model.model.norm.weight.clone()}, strict=False)
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items() if "flashcomm_shard" not in k})
    assert flashcomm.explain(model).shares == (3, 1)
    mlp, own = model.model.layers[0].mlp, model.model.layers[0].mlp.act_fn
    mlp.act_fn = nn.ReLU()
    with pytest.raises(RuntimeError, match=r"would undo your change to model\.layers\.0\.mlp\.act_fn"):
        model.load_state_dict(state)
    mlp.act_fn = own
    for each in models:
        each.model.layers[0].self_attn.scaling = 2.0
    model(IDS, output_hidden_states=True)
    model.load_state_dict(state)
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 3
    calls.clear()
    assert_near(model(IDS).logits, source(IDS).logits, 1e-4)
    assert (flashcomm.explain(model).shares, calls) == ((1, 2), [1])
    assert torch.equal(model.generate(IDS, max_new_tokens=3), source.generate(IDS, max_new_tokens=3))


@pytest.mark.on(shm(2))
def test_a_model_is_fitted_to_memory_or_refused_unread(tp, tmp_path):
    whole, folder = tiny("llama", intermediate_size=3000), tp.gather(tmp_path / "model")[0]
    if tp.rank == 0:
        whole.save_pretrained(folder)
    size = tp.gather(shares.weight_bytes(whole))[0]

    def load(first, second, **options):
        room = capacity.Room(int(size * (first, second)[tp.rank]), tp.rank)
        with measuring(tp, 1, 1), mock.patch.object(capacity, "room", return_value=room):
            return flashcomm.from_pretrained(folder, config=Config(**options))

    model = load(0.3, 0.9, shares="auto")
    assert shares.weight_bytes(model) <= size * (0.3, 0.9)[tp.rank]
    assert_matches(model(IDS).logits, whole(IDS).logits)
    needs = r"rank 0 needs [\d.]+ .iB and has [\d.]+ .iB free; the host of rank 1 needs"
    with mock.patch("flashcomm.hf.loading.checkpoint.StoredTensor.read", side_effect=AssertionError):
        with pytest.raises(ValueError, match=needs):
            load(0.3, 0.6, shares="auto")
        with pytest.raises(ValueError, match="leave the shares to auto"):
            load(0.3, 0.9, shares="even")


def test_a_file_larger_than_memory_opens(tmp_path):
    rows, file = 1 << 28, tmp_path / "model.safetensors"
    header = json.dumps({"weight": {"dtype": "F32", "shape": [rows, 256], "data_offsets": [0, rows << 10]}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + torch.arange(3.0).numpy().tobytes())
    os.truncate(file, 8 + len(header) + (rows << 10))  # 256 GiB of hole
    assert read_headers([file])["weight"].read((slice(0, 2), slice(1, 3))).tolist() == [[1, 2], [0, 0]]
    file.unlink()


def test_a_rank_reads_only_its_columns_from_disk(tmp_path):
    weight, file = torch.randn(256, 8 * mmap.PAGESIZE), tmp_path / "model.safetensors"  # rows of 32 pages
    safetensors.torch.save_file({"weight": weight}, file)
    stored = read_headers([file])["weight"]
    with file.open() as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read_bytes():
        return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])

    before, box = read_bytes(), (slice(0, 256), slice(0, 2 * mmap.PAGESIZE))
    with reading_no_further(True):
        assert torch.equal(stored.read(box), weight[box])
    assert read_bytes() - before < 0.4 * weight.nbytes

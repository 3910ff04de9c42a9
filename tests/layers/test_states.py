"""A rank's `state_dict()`: those that the first release saved still load, and none loads on the wrong rank."""

import collections
import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.testing import assert_close

import flashcomm
from flashcomm import ColumnParallelLinear, Config, RowParallelLinear
from ranks import shm

FOLDER = Path(__file__).parents[1] / "support/data/states"
FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"]


def parallel_model(saved):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**saved["model_config"])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    return flashcomm.parallelize(model, config=Config(**saved["flashcomm_config"]))


def two_layers(group=None, **options):
    up = ColumnParallelLinear.from_linear(nn.Linear(6, 11), group, config=Config(**options))
    return nn.Sequential(up, RowParallelLinear.from_linear(nn.Linear(11, 4), group, config=Config(**options)))


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("name", [*FAMILIES, "llama_w8a8", "qwen3_5_moe_text_w8a8_ep2"])
def test_a_released_models_state_loads(tp, name):
    saved = torch.load(FOLDER / f"{name}.pt")
    model, state = parallel_model(saved), saved["states"][tp.rank]
    model.load_state_dict(state, strict=True)
    assert {name for name in model.state_dict() if not name.endswith("flashcomm_shard")} == set(state)
    share = 2e-2 if "w8a8" in name else 1e-4  # on another processor an activation may round to the next int8 step
    assert_close(model(saved["input_ids"]).logits, saved["logits"], rtol=0, atol=share * saved["logits"].abs().max())


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("name", ["layers", "layers_w8a8"])
def test_released_layers_states_load(tp, name):
    saved = torch.load(FOLDER / f"{name}.pt")
    config = Config(**saved["flashcomm_config"])
    up = ColumnParallelLinear.from_sizes(6, 11, bias=True, config=config)
    from_sizes = nn.Sequential(up, RowParallelLinear.from_sizes(11, 4, bias=True, config=config))
    for layers in (two_layers(**saved["flashcomm_config"]), from_sizes):
        layers.load_state_dict(saved["states"][tp.rank], strict=True)
        assert_close(layers(saved["x"]), saved["y"])


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def assert_refused(module, state, message):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, strict=False)
    assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.on(shm(2))
def test_another_ranks_state_is_refused_before_anything_is_written(tp):
    saved = torch.load(FOLDER / "qwen3_5_moe_text.pt")
    for build in (two_layers, lambda: copy.deepcopy(two_layers()[1]), lambda: parallel_model(saved)):
        states, module = tp.gather(through_safetensors(build().state_dict())), build()
        other = 1 - tp.rank
        assert_refused(module, states[other], f"saved on rank {other} of 2, but is being loaded on rank {tp.rank} of 2")
        module.load_state_dict(states[tp.rank])
        assert_close(module.state_dict(), states[tp.rank], rtol=0, atol=0)


@pytest.mark.on(shm(2))
def test_part_of_a_models_state_still_knows_its_rank(tp):
    model = parallel_model(torch.load(FOLDER / "llama.pt"))
    theirs = tp.gather(dict(get_model_state_dict(model)))[1 - tp.rank]
    part = {name.removeprefix("model."): each for name, each in theirs.items() if name.startswith("model.")}
    assert_refused(model.model, part, f"saved on rank {1 - tp.rank} of 2")


@pytest.mark.on(shm(2))
def test_a_released_state_of_another_rank_is_refused(tp):
    saved = torch.load(FOLDER / "llama.pt")
    state = collections.OrderedDict(saved["states"][1 - tp.rank])
    state._metadata = {"": {"flashcomm_rank": 1 - tp.rank, "flashcomm_group_size": 2}}
    assert_refused(parallel_model(saved), state, f"saved on rank {1 - tp.rank} of 2")


@pytest.mark.on(shm(2))
def test_a_state_of_another_group_size_or_quantisation_is_refused(tp):
    alone, _ = dist.new_subgroups(1)
    assert_refused(two_layers(), two_layers(alone).state_dict(), "saved on rank 0 of 1")
    plain, quantised = two_layers(), two_layers(quantization="w8a8_dynamic")
    assert_refused(quantised, plain.state_dict(), "'0.weight' is torch.float32 in the state, but torch.int8")
    assert_refused(plain, quantised.state_dict(), "'0.weight' is torch.int8 in the state")

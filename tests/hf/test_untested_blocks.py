"""A block that no test has seen is split only if a small copy shows that this leaves its result as it is."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import flashcomm
from any_model import any_model
from flashcomm import Config
from flashcomm.hf import families
from flashcomm.hf.sample_run import relative_error, trial
from ranks import shm
from tiny_models import OPT_PLAN, randomize, tiny, tiny_opt

CHANGED = "whole: the split changed its result on a small copy"


def normed(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


class NormsItsFeatures(LlamaMLP):
    def forward(self, x):
        return self.down_proj(normed(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))


class AddsItsFeaturesMean(LlamaMLP):
    def forward(self, x):
        return super().forward(x) + self.up_proj(x).mean(-1, keepdim=True)


class NormsItsResult(LlamaMLP):
    def forward(self, x):
        return normed(super().forward(x)) + x


class WeighsItsHeadsByPlace(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        heads = self.q_proj(hidden_states).shape[-1] // self.head_dim
        slopes = torch.arange(1, heads + 1).repeat_interleave(self.head_dim)
        return self.o_proj(self.q_proj(hidden_states) / slopes), None


class CountsItsHeadsInTheConfig(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        return self.o_proj(
            self.q_proj(hidden_states).unflatten(-1, (self.config.num_attention_heads, 8)).flatten(2)
        ), None


def blocks_of_a_right_split(whole, **options):
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"), **options)
    assert relative_error(trial(model), trial(whole)) < 2e-4
    return flashcomm.explain(model).blocks


@pytest.mark.versions
@pytest.mark.on(shm(3))
@pytest.mark.parametrize(
    ("name", "kind", "how"),
    [
        ("mlp", NormsItsFeatures, CHANGED),
        ("mlp", AddsItsFeaturesMean, CHANGED),
        ("mlp", NormsItsResult, "split by"),
        ("self_attn", WeighsItsHeadsByPlace, CHANGED),
        ("self_attn", CountsItsHeadsInTheConfig, "whole: it failed once it was split"),
    ],
)
def test_a_block_of_the_users_own(tp, name, kind, how):
    whole, calls = tiny("llama"), []
    whole.model.layers[1].get_submodule(name).__class__ = kind
    blocks = blocks_of_a_right_split(whole)
    assert blocks[f"model.layers.1.{name}"].startswith(how)
    assert blocks[f"model.layers.0.{name}"].startswith("split by")

    whole.model.norm.register_forward_hook(lambda *_: calls.append("the check ran a hook"))
    seed = torch.get_rng_state()
    flashcomm.parallelize(whole)
    assert not calls
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.versions
@pytest.mark.on(shm(2))
def test_transformers_own_decorators_are_not_foreign(tp):
    model = flashcomm.parallelize(tiny("llama"), config=Config(fc1="on"))
    assert flashcomm.explain(model, (1, 4)).context.enabled


@pytest.mark.on(shm(2))
def test_foreign_code_inside_a_familiar_block(tp):
    softmax, function, experts = tiny("llama"), tiny("llama"), tiny("gpt_oss")
    softmax.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    del function.model.layers[1].mlp.act_fn
    function.model.layers[1].mlp.act_fn = normed
    experts.model.layers[1].mlp.experts._apply_gate = lambda both: normed(both[..., ::2]) * both[..., 1::2]
    for whole in (softmax, function, experts):
        blocks = blocks_of_a_right_split(whole)
        assert blocks["model.layers.1.mlp"] == CHANGED
        assert "split by" in blocks["model.layers.0.mlp"]


@pytest.mark.on(shm(2))
def test_a_patched_class_is_checked_before_any_weight_is_read(tp, tmp_path):
    tiny("llama").save_pretrained(tmp_path)  # rank 0 writes
    tp.gather("saved")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LlamaMLP, "forward", NormsItsFeatures.forward)
        model = flashcomm.from_pretrained(tmp_path)
        assert relative_error(trial(model), trial(tiny("llama"))) < 2e-4
        assert flashcomm.explain(model).blocks["model.layers.0.mlp"] == CHANGED


class ReadsItsEmbedding(transformers.OPTForCausalLM):
    def forward(self, *args, **kwargs):
        out = super().forward(*args, **kwargs)
        out.logits = out.logits + self.get_input_embeddings().weight[:, 0].sum()
        return out


@pytest.mark.on(shm(2))
def test_a_plan_that_splits_what_the_model_reads_whole(tp):
    whole = tiny_opt()
    whole.__class__ = ReadsItsEmbedding
    for layer in whole.model.decoder.layers[1:]:
        layer.activation_fn = nn.Softmax(-1)
    blocks = blocks_of_a_right_split(whole, plan=OPT_PLAN | {"fc1": "colwise", "fc2": "rowwise"})
    assert blocks["the vocabulary"] == blocks["model.decoder.layers.1.{fc1, fc2}"] == CHANGED
    assert blocks["model.decoder.layers.0.{fc1, fc2}"].startswith("split by")


@pytest.mark.on(shm(2))
def test_a_model_with_no_sound_block_is_refused_unchanged(tp):
    model = randomize(nn.Sequential(nn.Linear(6, 11), nn.Softmax(-1), nn.Linear(11, 4)))
    with pytest.raises(ValueError, match=r"can split no block.*the split changed its result"):
        flashcomm.parallelize(model, plan={"0": "colwise", "2": "rowwise"})
    assert type(model[0]) is nn.Linear


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "olmo2", "phi3", "gemma3_text"])
def test_the_check_passes_sound_blocks(tp, model_type):
    whole = any_model(model_type)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "TESTED_TYPES", frozenset())
        blocks = blocks_of_a_right_split(whole, plan={"o_proj": "rowwise"})
    assert not [how for how in blocks.values() if "small copy" in how]
    assert any("split by" in how for how in blocks.values())

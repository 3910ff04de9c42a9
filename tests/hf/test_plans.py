"""Plans from outside the package, and models that the sweep has not seen."""

import copy
import logging
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import flashcomm
from flashcomm import Config
from flashcomm.hf.sample_run import relative_error, trial
from ranks import shm
from tiny_models import COMMON, CONFIGS, OPT_PLAN, assert_matches, randomize, tiny, tiny_opt


def parallelize_with_a_warning(tp, whole, **options):
    with mock.patch.object(logging.getLogger("flashcomm"), "warning") as warning:
        model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"), **options)
    assert ["flashcomm check MODEL" in call.args[0] for call in warning.call_args_list] == [True] * (tp.rank == 0)
    return model


@pytest.mark.on(shm(2, 3))
def test_a_users_plan_for_a_type_that_has_none(tp, tmp_path):
    whole = tiny_opt()
    plan = OPT_PLAN | {"layers.*.fc1": "colwise", "layers.*.fc2": "rowwise"}
    whole.save_pretrained(tmp_path)  # rank 0 writes
    tp.gather("saved")
    with pytest.raises(ValueError, match=r"'opt'.*no tensor-parallel plan"):
        flashcomm.from_pretrained(tmp_path)
    for model in (parallelize_with_a_warning(tp, whole, plan=plan), flashcomm.from_pretrained(tmp_path, plan=plan)):
        assert relative_error(trial(model), trial(whole)) < 2e-4
        layer = model.model.decoder.layers[0]
        assert sum(tp.gather(len(layer.fc1.weight))) == 50
        assert sum(tp.gather(layer.self_attn.out_proj.weight.shape[1])) == 40
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert sum(tp.gather(len(model.lm_head.weight))) == 101


class NewConfig(transformers.LlamaConfig):
    model_type = "a_new_type"


@pytest.mark.on(shm(2))
def test_an_unseen_type_loads_by_its_own_plan_with_fc1_off(tp):
    whole = randomize(transformers.LlamaForCausalLM(NewConfig(**COMMON, **CONFIGS["llama"])))
    model = parallelize_with_a_warning(tp, whole)
    assert relative_error(trial(model), trial(whole)) < 2e-4
    explanation = flashcomm.explain(model, 512)
    assert not explanation.context.enabled
    assert "not been tested" in explanation.context.reason
    assert explanation.blocks["model.layers.0.mlp"] == "split by intermediate feature"


class ShiftingLayer(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        return super().forward(x + x.roll(1, 1), **kwargs)


@pytest.mark.on(shm(2))
def test_a_foreign_layer_under_a_familiar_type_counts_as_unseen(tp):
    whole = tiny("llama")
    whole.model.layers[1].__class__ = ShiftingLayer
    assert relative_error(trial(parallelize_with_a_warning(tp, whole)), trial(whole)) < 2e-4


@pytest.mark.on(shm(2))
def test_a_plan_may_keep_a_block_whole_and_fc1_still_serves(tp):
    whole = tiny("qwen3")
    plan = {"layers.0.self_attn": "replicate", "layers.1.mlp": "replicate"}
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"), plan=plan)
    assert relative_error(trial(model), trial(whole)) < 2e-4
    explanation = flashcomm.explain(model, 5)
    assert explanation.context.enabled
    assert [name for name, how in explanation.blocks.items() if how == "whole: the plan says so"] == [
        f"model.{name}" for name in plan
    ]


@pytest.mark.on(shm(2))
def test_a_block_with_a_parameter_that_the_plan_does_not_know_stays_whole(tp):
    sizes = {**COMMON, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 2}
    whole = randomize(transformers.CohereForCausalLM(transformers.CohereConfig(**sizes, use_qk_norm=True)))
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"))
    assert relative_error(trial(model), trial(whole)) < 2e-4
    assert "how to split q_norm.weight" in flashcomm.explain(model).blocks["model.layers.0.self_attn"]


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    ("family", "plan", "reason"),
    [
        ("llama", {"k_proj": "replicate", "v_proj": "replicate"}, "keeps k_proj whole"),
        ("qwen3", {"k_proj": "replicate", "v_proj": "replicate"}, None),  # it has one KV head
        ("llama", {"up_proj": "replicate"}, "keeps up_proj whole"),
        ("gpt2", {"attn.c_attn": "colwise"}, "must be packed_colwise"),
        ("phi3", transformers.Phi3Config.base_model_tp_plan, None),
    ],
)
def test_a_plan_that_would_mix_heads_or_features_up_leaves_the_block_whole(tp, family, plan, reason):
    whole = tiny(family)
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on"), plan=plan)
    assert relative_error(trial(model), trial(whole)) < 2e-4
    stays = {how for how in flashcomm.explain(model).blocks.values() if how.startswith("whole")}
    assert [reason in how for how in stays] == [True] * (reason is not None)


@pytest.mark.on(shm(3))
def test_any_module_takes_a_plan(tp):
    block = nn.Sequential(nn.Linear(6, 11), nn.GELU(), nn.Linear(11, 4))
    whole, x = randomize(nn.Sequential(nn.LayerNorm(6), block)), torch.arange(30.0).view(5, 6).sin()
    model = flashcomm.parallelize(copy.deepcopy(whole), plan={"1.0": "colwise", "1.2": "rowwise"})
    assert_matches(model(x), whole(x))
    assert sum(tp.gather(len(model[1][0].weight))) == 11


@pytest.mark.on(shm(2))
def test_mistakes_in_a_plan(tp):
    for plan, message in [
        ({"layers.*.fc_1": "colwise"}, r"'layers\.\*\.fc_1' matches no module"),
        ({"fc1": "columnwise"}, "the style 'columnwise', but the styles are colwise"),
        ({"fc1": "colwise"}, "can split no block"),
        ({"q_proj": "colwise", "out_proj": "rowwise"}, "does not say how to split k_proj.weight"),
        (["fc1"], "plan must map patterns to styles"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            flashcomm.parallelize(tiny_opt(), plan=plan)

"""The families that are supported by name, with their published options, loaded from checkpoints."""

import copy

import pytest
import torch

import flashcomm
from flashcomm import Config
from flashcomm.hf.sample_run import relative_error, trial
from model_pairs import count_collectives, pair
from ranks import shm
from tiny_models import PLAIN_EXPERTS, PUBLISHED, assert_matches, tiny, token_ids

QUICK = ("gemma3_text", "deepseek_v3", "gpt_oss", "olmo2", "granite", "gpt2")
MOE = ("mixtral", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen2_moe", "qwen3_next", "llama4_text")


@pytest.mark.on(shm(2, 3))
@pytest.mark.parametrize("family", [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in PUBLISHED])
def test_every_block_is_split_and_the_logits_are_transformers(tp, family, tmp_path):
    whole = tiny(family)
    whole.save_pretrained(tmp_path)  # rank 0 writes
    tp.gather("saved")
    expected = trial(whole, length=11)
    options = PLAIN_EXPERTS | {"attn_implementation": whole.config._attn_implementation}
    loaded = flashcomm.from_pretrained(tmp_path, config=Config(fc1="on"), **options)
    split = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="off", ep_size=tp.size))
    for model in (loaded, split):
        assert relative_error(trial(model, length=11), expected) < 2e-4

    explanation = flashcomm.explain(loaded, (3, 7))
    assert explanation.context.enabled
    assert {name for name, how in explanation.blocks.items() if how.startswith("whole")} <= {"model.visual"}
    assert len(loaded.lm_head.weight) == len(loaded.get_input_embeddings().weight) <= 101 // tp.size + 1
    ours, theirs = (sum(p.numel() for p in each.get_decoder().parameters()) for each in (loaded, whole))
    assert sum(tp.gather(ours)) / tp.size < (0.7 if tp.size == 2 else 0.55) * theirs
    ids = token_ids(1, 6)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (loaded, whole)))


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", MOE)
def test_routed_and_shared_experts_are_summed_once(tp, family):
    whole, model = pair(family, tp)
    theirs, ours = (
        getattr(each.model.layers[-1], "mlp", None) or each.model.layers[-1].feed_forward for each in (whole, model)
    )
    x = torch.randn(1, 5, 36, generator=torch.Generator().manual_seed(0))
    counts = count_collectives(lambda: assert_matches(ours(x)[0], theirs(x)[0]))
    assert counts == {"all_gather": 1, "all_reduce": 1}  # the route, and the sum


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(("family", "quantised"), [("mixtral", True), ("gpt_oss", False)])
def test_w8a8_takes_plain_experts_and_says_when_it_cannot(tp, family, quantised):
    whole = tiny(family, scale=0.05, num_local_experts=3, num_experts_per_tok=3)  # so rounding changes no choice
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1="on", quantization="w8a8_dynamic"))
    assert (model.model.layers[0].mlp.experts.down_proj.dtype == torch.int8) == quantised
    assert ("not quantised" not in flashcomm.explain(model).blocks["model.layers.0.mlp"]) == quantised
    assert_matches(model(token_ids(1, 7)).logits, whole(token_ids(1, 7)).logits, tolerance=0.03)


@pytest.mark.on(shm(3))
def test_experts_of_their_own_kind_under_transformers_grouped_matmul(tp):
    whole = tiny("gpt_oss", intermediate_size=40, hidden_size=40)
    whole.set_experts_implementation("grouped_mm")
    for ep_size in (1, 3):
        model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(ep_size=ep_size))
        assert relative_error(trial(model), trial(whole)) < 2e-4


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["gpt_oss", "olmo2", "phi3", "deepseek_v3", "gpt2"])
def test_hidden_states_and_attentions_come_back_whole(tp, family):
    whole, model = pair(family, tp, attn_implementation="eager")
    got, expected = (
        each(token_ids(2, 5), output_hidden_states=True, output_attentions=True) for each in (model, whole)
    )
    for field in ("hidden_states", "attentions"):
        assert len(got[field]) == len(expected[field]) > 1
        for ours, theirs in zip(got[field], expected[field], strict=True):
            assert_matches(ours, theirs)

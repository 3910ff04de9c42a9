"""transformers' continuous batching gives each prompt the tokens that the unsharded model gives it alone."""

import copy

import pytest
import torch
import transformers

import flashcomm
from flashcomm.hf.batching.sequences import Need, Sequences
from flashcomm.hf.batching.steps import Limits
from model_pairs import pair
from ranks import c10d, shm
from tiny_models import VOCAB, tiny, token_ids

NEW = 7
SHARED = token_ids(20, seed=9).tolist()
PROMPTS = [token_ids(length, seed=length).tolist() for length in (1, 3, 11, 2, 29)] + [[*SHARED, 5], [*SHARED, 6, 7]]
GREEDY = transformers.GenerationConfig(do_sample=False, max_new_tokens=NEW, eos_token_id=VOCAB)
FAST = ["llama", "qwen2", "qwen3_5_moe_text"]
OTHERS = ["qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3", "granite", "deepseek_v3", "qwen3_next"]


def alone(whole, prompts):
    options = {"do_sample": False, "max_new_tokens": NEW, "eos_token_id": VOCAB, "pad_token_id": VOCAB}
    return [whole.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]


def batched(model, prompts, settings=GREEDY, **options):
    results = model.generate_batch(prompts, settings, transformers.ContinuousBatchingConfig(**options))
    assert [each.error for each in results.values()] == [None] * len(results)
    return [each.generated_tokens for each in results.values()]


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("family", [*FAST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_prompts_in_chunks_and_with_a_common_start(tp, family):
    whole, model = pair(family, tp, "auto")
    assert batched(model, PROMPTS, max_batch_tokens=8) == alone(whole, PROMPTS)
    assert not vars(model)["_flashcomm_caches"]


@pytest.mark.on(shm(2) + c10d(2))
def test_sequences_share_their_decode_steps_under_fc1_too(tp):
    (whole, model), shapes = pair("llama", tp, "on"), []
    model.register_forward_pre_hook(lambda _, __, given: shapes.append(given["input_ids"].shape), with_kwargs=True)
    assert batched(model, PROMPTS) == alone(whole, PROMPTS)
    assert (len(PROMPTS), 1) in shapes


@pytest.mark.on(shm(2))
def test_a_full_cache_several_answers_and_a_hook(tp):
    whole, model = pair("llama", tp, "auto")
    expected = alone(whole, PROMPTS)
    assert batched(model, PROMPTS, num_blocks=12, page_size=4) == expected
    twice = copy.deepcopy(GREEDY)
    twice.update(do_sample=True, top_k=1, num_return_sequences=2)
    assert batched(model, PROMPTS, twice) == [tokens for tokens in expected for _ in range(2)]
    for each in (whole, model):
        each.model.layers[0].register_forward_hook(lambda _, __, out: out * 2)
    assert batched(model, PROMPTS) == alone(whole, PROMPTS) != expected


@pytest.mark.on(shm(2))
def test_ranks_that_differ_and_an_error_in_a_step_raise_on_all(tp):
    whole, model = tiny("llama"), flashcomm.parallelize(tiny("llama"))
    with pytest.raises(ValueError, match="generate_batch differ between the ranks"):
        model.generate_batch([[3, tp.rank]], GREEDY)
    hook = model.register_forward_pre_hook(
        lambda _, __, given: 1 / (given["input_ids"].numel() != 3 or tp.rank == 0) and None, with_kwargs=True
    )
    with pytest.raises((RuntimeError, ZeroDivisionError), match="division by zero"):
        model.generate_batch(PROMPTS, GREEDY)
    hook.remove()
    assert batched(model, PROMPTS[:2]) == alone(whole, PROMPTS[:2])


def tokens_fed(sequences, request, tokens, running=()):
    step, _ = sequences.plan([Need(request, tokens, len(tokens), True)], {request, *running})
    return len(step.fed[0][2])


@pytest.mark.parametrize(("croppable", "edited"), [(1000, 11), (0, 41)])
def test_a_follow_up_is_fed_only_what_is_new(croppable, edited):
    sequences, first = Sequences(Limits(1000, 0, croppable, True), None, True), list(range(40))
    assert tokens_fed(sequences, "first", first) == 40
    assert tokens_fed(sequences, "edited", [*first[:30], *range(100, 111)]) == edited
    assert tokens_fed(sequences, "another", [0, 200, 201]) == 3
    assert tokens_fed(sequences, "follow-up", [*first, 50, 51]) == 2


def test_idle_caches_give_way_to_running_ones():
    sequences = Sequences(Limits(100, 0, 1000, True), None, True)
    for request in range(3):
        tokens_fed(sequences, request, [request] * 40)
    assert (tokens_fed(sequences, "kept", [2] * 41), tokens_fed(sequences, "dropped", [0] * 41)) == (1, 41)

"""`generate` on a parallelized model gives the original's tokens, and all ranks the same."""

import os
from functools import partial

import pytest
import torch
import transformers

import flashcomm
from flashcomm import Config
from generation_cases import OPTIONS, SMOLLM
from model_pairs import count_collectives, pair
from ranks import c10d, shm
from tiny_models import assert_matches, tiny, token_ids


@pytest.mark.versions
@pytest.mark.on(shm(2) + c10d(3))
def test_usual_options_with_ranks_seeded_differently(tp):
    whole, model = pair("llama", tp)
    ids, mask = token_ids(2, 7), torch.ones(2, 7, dtype=torch.long)
    mask[0, :3] = 0
    for name, options in OPTIONS.items():
        torch.manual_seed(0)
        expected = whole.generate(ids, attention_mask=mask, max_new_tokens=6, **options)
        torch.manual_seed(tp.rank)
        assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=6, **options), expected), name


@pytest.mark.on(shm(2))
def test_assisted_generation_embeddings_and_scores(tp):
    whole, model = pair("qwen3", tp)
    ids, length = token_ids(1, 6).repeat(1, 2), {"max_new_tokens": 6}
    expected = whole.generate(ids, **length, output_logits=True, return_dict_in_generate=True)
    got = model.generate(ids, **length, output_logits=True, return_dict_in_generate=True)
    assert_matches(torch.stack(got.logits), torch.stack(expected.logits))
    for helper in ({"prompt_lookup_num_tokens": 2}, {"assistant_model": flashcomm.parallelize(tiny("qwen3", seed=1))}):
        assert torch.equal(model.generate(ids, **length, **helper), expected.sequences)
    embeds = whole.get_input_embeddings()(ids)
    assert torch.equal(model.generate(inputs_embeds=embeds, **length), expected.sequences[:, 12:])


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("alike", [True, False])
def test_sampling_keeps_seeds_alike_or_apart_as_they_were(tp, alike):
    _, model = pair("llama", tp)
    torch.manual_seed(0 if alike else tp.rank)
    first, second = (model.generate(token_ids(1, 3), do_sample=True, max_new_tokens=8) for _ in range(2))
    assert not torch.equal(first, second)
    draws = tp.gather(torch.rand(()).item())
    assert (draws[0] == draws[1]) == alike


@pytest.mark.on(shm(3))
def test_one_ranks_clock_or_randomness_cannot_split_the_ranks(tp):
    _, model = pair("llama", tp, eos_token_id=None)
    ids = token_ids(1, 3)
    assert model.generate(ids, max_new_tokens=50, max_time=1e-9 if tp.rank == 1 else 1e9).shape == (1, 4)

    def own_noise(input_ids, scores):
        return scores + torch.tensor(list(os.urandom(scores.shape[1])))

    results = tp.gather(model.generate(ids, max_new_tokens=8, logits_processor=[own_noise]).tolist())
    assert results[0] == results[1] == results[2]
    deadline = {"max_time": 1e-9 if tp.rank == 1 else 1e9, "logits_processor": [lambda _, scores: scores.roll(tp.rank)]}
    assert model.generate(ids, max_new_tokens=8, **deadline).shape == (1, 4)


@pytest.fixture(scope="module")
def smollm_answer():
    chat = [{"role": "user", "content": "Name three rivers, and say where each one is."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return ids.tolist(), model.generate(ids, max_new_tokens=24, do_sample=False).tolist()


@pytest.mark.slow
@pytest.mark.on(shm(1, 2, 3))
def test_smollm2_gives_transformers_greedy_tokens(tp, smollm_answer):
    (prompt, expected), fc1 = smollm_answer, "on" if tp.size == 3 else "off"
    model = flashcomm.from_pretrained(SMOLLM, config=Config(fc1=fc1), dtype=torch.float32)
    assert model.generate(torch.tensor(prompt), max_new_tokens=24, do_sample=False).tolist() == expected


@pytest.mark.slow
@pytest.mark.on(shm(2, 3))
def test_gpt2_with_its_published_weights(tp):
    name, ids = "openai-community/gpt2", torch.tensor([[464, 3139, 286, 4881, 318]])
    whole = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = flashcomm.from_pretrained(name, config=Config(fc1="on"))
    assert model.num_parameters() < 1.02 * whole.num_parameters() / tp.size
    assert_matches(model(ids).logits, whole(ids).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=8, pad_token_id=0) for each in (model, whole)))


@pytest.mark.on(shm(2))
def test_a_token_costs_one_exchange_beside_the_models_own(tp):
    model = pair("llama", tp, "off", eos_token_id=None)[1]
    few, more = (count_collectives(partial(model.generate, token_ids(1, 3), max_new_tokens=n)) for n in (2, 5))
    assert (more - few)["all_gather"] == 3 * 2  # the logits, and the token with its verdict


@pytest.mark.on(shm(2))
def test_a_class_with_a_generate_of_its_own(tp):
    whole, model = tiny("llama"), tiny("llama")
    base = type(model)
    model.__class__ = type(base.__name__, (base,), {"generate": lambda *args, **kwargs: base.generate(*args, **kwargs)})
    ids = token_ids(2, 7)
    tokens = flashcomm.parallelize(model).generate(ids, max_new_tokens=3)
    assert torch.equal(tokens, whole.generate(ids, max_new_tokens=3))

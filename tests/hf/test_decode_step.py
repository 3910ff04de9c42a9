"""The step that a graph replays, run by Python on the CPU, so that every family and release of transformers meets it.

tests/ascend/test_graphs.py captures it.
"""

import contextlib
import copy
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import cache_utils
from transformers.models.llama import modeling_llama

import flashcomm
from flashcomm import Config
from flashcomm.hf.graphs import device, obstacles
from ranks import shm
from tiny_models import CACHE, CONFIGS, PUBLISHED, assert_matches, image_prompt, tiny, tiny_with_vision, token_ids

FAMILIES = sorted(obstacles.MODEL_TYPES & {*CONFIGS, *PUBLISHED})
OPTIONS = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


@contextlib.contextmanager
def graphs_in_python():
    """Yields the captures and the replays that are made."""
    captures, replays = [], []

    def capture(function, _):
        captures.append(outputs := SimpleNamespace())

        def replay():
            outputs.logits = function().logits
            replays.append(1)

        return SimpleNamespace(replay=replay), outputs

    with (
        mock.patch.object(obstacles, "device_obstacle", return_value=""),
        mock.patch.object(device, "capture", capture),
    ):
        yield captures, replays


def assert_generates_alike(whole, prompts):
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(graph="on"))
    with graphs_in_python() as (_, replays):
        for prompt in prompts:
            expected, got = (each.generate(**prompt, **OPTIONS) for each in (whole, model))
            assert torch.equal(got.sequences, expected.sequences)
            assert_matches(torch.stack(got.logits), torch.stack(expected.logits))
    assert len(replays) == 4 * len(prompts) - 1
    return model, got, expected


def test_every_type_that_may_be_captured_is_tested():
    assert {*FAMILIES, "qwen3_5", "qwen3_5_moe"} == obstacles.MODEL_TYPES


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.versions if name in CONFIGS else pytest.mark.slow) for name in FAMILIES],
)
def test_padding_a_second_call_and_the_returned_cache(tp, family):
    whole, mask = tiny(family), torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
    prompts = [{"input_ids": token_ids(2, 7), "attention_mask": mask}, {"input_ids": token_ids(2, 3, seed=1)}]
    model, got, expected = assert_generates_alike(whole, prompts)
    last = got.sequences[:, -1:]
    assert_matches(model(last, **{CACHE: got[CACHE]}).logits, whole(last, **{CACHE: expected[CACHE]}).logits)


@pytest.mark.versions
@pytest.mark.on(shm(2))
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_as_published_with_and_without_an_image(tp, family):
    assert_generates_alike(tiny_with_vision(family), [image_prompt(), {"input_ids": token_ids(1, 4)}])


@pytest.mark.on(shm(2))
def test_a_patch_to_transformers_is_captured_anew(tp):
    model = flashcomm.parallelize(tiny("llama"), config=Config(graph="on"))
    with graphs_in_python() as (captures, _), pytest.MonkeyPatch.context() as patch:
        for count, (owner, name) in enumerate([(modeling_llama, "rotate_half"), (cache_utils.StaticLayer, "update")]):
            for _ in range(2):
                model.generate(token_ids(1, 3), **OPTIONS)
            assert len(captures) == count + 1
            patch.setattr(owner, name, mock.create_autospec(own := getattr(owner, name), side_effect=own))
        model.generate(token_ids(1, 3), **OPTIONS)
    assert len(captures) == 3


@pytest.mark.on(shm(2))
def test_the_cpu_says_once_that_it_has_no_graphs(tp):
    whole, ids = tiny("llama"), token_ids(1, 3)
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(graph=" Yes"))
    with mock.patch.object(logging.getLogger("flashcomm"), "warning") as warning:
        for _ in range(2):
            assert torch.equal(model.generate(ids, max_new_tokens=3), whole.generate(ids, max_new_tokens=3))
    assert [call.args[1] for call in warning.call_args_list] == ["the model is on cpu, which has no graphs"][tp.rank :]

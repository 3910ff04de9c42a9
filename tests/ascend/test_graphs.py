"""`generate` with its decode step captured gives plain transformers' tokens, or else says why it runs eagerly."""

import copy
import gc
import logging
import os
import pickle
import re
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers

import flashcomm
from counts import REPLAY, Recorder
from flashcomm import Config
from flashcomm.hf.graphs import generate as graph_generate
from flashcomm.hf.graphs.obstacles import MODEL_TYPES
from npu_ranks import fused_among, npu
from ranks import World
from tiny_models import CACHE, PUBLISHED, assert_matches, tiny, token_ids

BEGIN = "aclmdlRICaptureBegin"
# What picks a token greedily, pads finished sequences, judges stopping, and shares the tokens and the verdicts.
SAMPLING = {
    "HcclAllGather",
    *(
        "aclnn" + op
        for op in ("ArgMax", "Mul", "Rsubs", "Add", "Cat", "InplaceCopy", "InplaceFillScalar", "Any", "Max")
    ),
    *("aclnn" + op for op in ("EqTensor", "EqScalar", "BitwiseNot", "BitwiseOrTensor", "BitwiseAndTensor")),
}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 64, "scale": 0.03}


def pair(family="llama", config=None, **sizes):
    """transformers' model on the CPU, and ours on the NPU. Neither stops early unless it is told to."""
    whole = tiny(family, eos_token_id=None, **sizes)
    return whole, flashcomm.parallelize(copy.deepcopy(whole), config=config or Config(graph="on")).npu()


def prompt(batch=2, length=7, new=5, seed=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, : length // 2] = 0
    return {"input_ids": token_ids(batch, length, seed=seed) * mask, "attention_mask": mask, "max_new_tokens": new}


def record(model, tp, **options):
    """What `generate` returns, and its calls to CANN."""
    moved = {key: value.npu() if isinstance(value, torch.Tensor) else value for key, value in options.items()}
    recorder = Recorder(tp.size)
    moved["logits_processor"] = [*options.get("logits_processor", []), recorder]
    return model.generate(**moved), recorder


def check(whole, model, tp, **options):
    """Compares tokens and logits with transformers' on the CPU, and gives the numbers of captures and of replays."""
    options |= WITH_LOGITS
    expected, (got, recorder) = whole.generate(**options), record(model, tp, **options)
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_matches(torch.stack(got.logits), torch.stack(expected.logits))
    entries = [call["entry"] for segment in recorder.segments for call in segment]
    return entries.count(BEGIN), entries.count(REPLAY)


@contextmanager
def says(tp, reason):
    with mock.patch.object(logging.getLogger("flashcomm"), "warning") as warning:
        yield
    said = [call.args[0] % call.args[1:] for call in warning.call_args_list if "eagerly" in call.args[0]]
    assert len(said) == (tp.rank == 0), said
    assert all(re.search(reason, message) for message in said), said


@pytest.mark.on(npu(3))
@mock.patch.object(graph_generate, "_LENGTH_UNIT", 16)
def test_calls_of_other_sizes_reuse_the_graph_or_capture_anew(tp):
    whole, model = pair(config=Config(graph="on", fc1="on"))
    assert check(whole, model, tp, **prompt()) == (1, 3)  # after the prefill and one eager step
    assert check(whole, model, tp, **prompt(length=4, new=3, seed=1)) == (0, 2)
    assert check(whole, model, tp, input_ids=token_ids(2, 9), max_new_tokens=3, prefill_chunk_size=4) == (0, 2)
    assert check(whole, model, tp, **prompt(batch=1, length=1, new=1)) == (0, 0)
    assert check(whole, model, tp, **prompt(batch=1, length=1, new=4)) == (1, 2)
    assert check(whole, model, tp, **prompt(batch=1, length=13, new=4)) == (0, 3)  # fills the cache
    assert check(whole, model, tp, **prompt(batch=1, length=14, new=4)) == (1, 2)


@pytest.mark.on(npu(2))
def test_sampling_and_stopping_are_those_of_transformers(tp):
    whole, model = pair()
    options = {**prompt(), "do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2}
    plain, drawn = copy.deepcopy(whole).npu(), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        drawn.append(record(plain, tp, **options)[0].tolist())
        torch.manual_seed(seed + 7 * tp.rank)
        got, recorder = record(model, tp, **options)
        assert got.tolist() == drawn[-1]
        entries = [call["entry"] for call in recorder.segments[-1]]
        assert (entries.count(REPLAY), sum("Synchronize" in entry for entry in entries)) == (1, 1)
    assert drawn[0] != drawn[1]

    tokens = whole.generate(**prompt(new=8))
    stopping = {**prompt(new=8), "eos_token_id": [tokens[0, 9].item(), tokens[1, 11].item()], "min_new_tokens": 2}
    new = whole.generate(**stopping).shape[1] - 7
    assert 2 < new < 8
    assert check(whole, model, tp, **stopping) == (1, new - 2)
    embeds = whole.get_input_embeddings()(token_ids(2, 5))
    assert check(whole, model, tp, inputs_embeds=embeds, max_new_tokens=3) == (0, 2)


@pytest.mark.on(npu(2))
def test_one_ranks_clock_or_scores_cannot_split_the_ranks(tp):
    whole, model = pair()
    own_scores = {"logits_processor": [lambda _, scores: scores * (1 - 2 * tp.rank)]}
    assert record(model, tp, **prompt(), **own_scores)[0].tolist() == whole.generate(**prompt()).tolist()
    assert record(model, tp, **prompt(), **own_scores, max_time=1e-9 if tp.rank else 1e9)[0].shape == (2, 8)


@pytest.mark.on(npu(2))
def test_the_returned_cache_is_the_callers_to_go_on_from(tp):
    whole, model = pair("qwen2")  # with a sliding window
    first, _ = record(model, tp, **prompt(batch=1), return_dict_in_generate=True)
    assert check(whole, model, tp, **prompt(batch=1, seed=1)) == (0, 4)
    assert type(first[CACHE]) is transformers.DynamicCache
    ids = torch.cat([first.sequences.cpu(), token_ids(1, 2)], 1)
    with says(tp, "it was given a cache"):
        got, _ = record(model, tp, input_ids=ids, max_new_tokens=3, **{CACHE: first[CACHE]})
    assert got.tolist() == whole.generate(ids, max_new_tokens=3).tolist()


@pytest.mark.on(npu(2))
def test_a_change_on_any_rank_is_captured_anew(tp):
    whole, model = pair()
    assert check(whole, model, tp, **prompt(new=3)) == (1, 1)
    for each in (whole, model):
        each.model.norm.weight.mul_(2)
    assert check(whole, model, tp, **prompt(new=3)) == (0, 2)
    if tp.rank == 1:
        old, model.model.norm.weight.data = model.model.norm.weight.data, model.model.norm.weight.clone()
        old.zero_()
    assert check(whole, model, tp, **prompt(new=3)) == (1, 1)
    for each in (whole, model):
        each.model.layers[0].self_attn.scaling *= 3
    assert check(whole, model, tp, **prompt(new=3)) == (1, 1)
    with torch.inference_mode():
        assert check(whole, model, tp, **prompt(new=3)) == (1, 1)


@pytest.mark.on(npu(2))
def test_a_model_is_left_as_it_was_and_takes_its_graph_with_it(tp):
    whole, model = pair()
    attributes = set(vars(model))

    def fail(input_ids, scores):
        if input_ids.shape[1] == 10:
            raise KeyError("a processor's")
        return scores

    with pytest.raises(KeyError, match="a processor's"):
        record(model, tp, **prompt(), logits_processor=[fail])
    assert check(whole, model, tp, **prompt(new=3)) == (0, 2)  # the error was held until the step was over
    assert set(vars(model)) == attributes
    unpickled = pickle.loads(pickle.dumps(model)).npu()  # torch_npu 2.10 unpickles every tensor on the CPU
    assert check(whole, unpickled, tp, **prompt(new=3)) == (1, 1)
    step = weakref.ref(graph_generate._kept[model].step)
    gc.disable()
    try:
        del model
        assert step() is None
    finally:
        gc.enable()


@pytest.mark.on(npu(2))
def test_it_is_off_unless_asked_for(tp):
    assert check(*pair(config=Config()), tp, **prompt(new=3)) == (0, 0)


@pytest.mark.on(npu(2))
def test_what_a_graph_cannot_do_runs_eagerly_on_all_ranks(tp):
    whole, model = pair()
    for reason, options in {
        "use_cache is off": {"use_cache": False},
        "it was given output_hidden_states": {"output_hidden_states": True},
        "it uses beam search": {"num_beams": 2},
    }.items():
        with says(tp, reason):
            assert check(whole, model, tp, **prompt(new=3), **options) == (0, 0)
    calls = []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)) if tp.rank == 1 else None
    with says(tp, "on rank 1, model.layers.1.mlp has a hook"):
        assert check(whole, model, tp, **prompt(new=4)) == (0, 0)
    assert len(calls) == 4 * tp.rank
    if hook:
        hook.remove()
    assert check(whole, model, tp, **prompt(new=3)) == (1, 1)


@pytest.mark.on(npu(2))
def test_a_read_back_is_named_and_not_tried_again(tp):
    whole, model = pair(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with says(tp, r"modeling_rope_utils.py:\d+: the step reads back"):
        assert check(whole, model, tp, **prompt()) == (1, 0)
        assert check(whole, model, tp, **prompt(new=3)) == (0, 0)
    assert torch.npu.get_sync_debug_mode() == 0

    whole, model = pair()
    head = type(model.lm_head)
    forward = head.forward
    with (
        mock.patch.object(head, "forward", lambda *args: forward(*args).cpu().npu()),
        says(tp, r"test_graphs.py:\d+: the step reads back"),
    ):
        assert check(whole, model, tp, **prompt()) == (1, 0)


@pytest.mark.on(npu(2))
def test_a_capture_that_fails_on_one_rank_is_dropped_by_all(tp):
    whole, model = pair()
    norm = type(model.model.norm)
    forward = norm.forward

    def refuse(self, x):
        if tp.rank == 1 and self is model.model.norm and torch.npu.is_current_stream_capturing():
            raise RuntimeError("this op cannot be captured")
        return forward(self, x)

    with (
        mock.patch.object(norm, "forward", refuse),
        says(tp, r"on rank 1, the capture failed at .*: this op cannot be"),
    ):
        assert check(whole, model, tp, **prompt()) == (1, 0)
        assert check(whole, model, tp, **prompt(new=3)) == (0, 0)
    assert check(whole, model, tp, **prompt(new=3)) == (1, 1)


def use_task_queue_2(rank):
    if rank == 1:
        os.environ["TASK_QUEUE_ENABLE"] = "2"


def generate_under_task_queue_2():
    (tp,) = npu(2)
    with says(tp, "on rank 1, torch_npu cannot capture under TASK_QUEUE_ENABLE=2"):
        assert check(*pair(), tp, **prompt(new=3)) == (0, 0)
    # torch_npu's own refusal, which a capture meets if the variable is changed after it was read
    with mock.patch.dict(os.environ, TASK_QUEUE_ENABLE="1"), says(tp, "Do not support TASK_QUEUE_ENABLE = 2"):
        assert check(*pair(), tp, **prompt(new=4))[1] == 0
    assert torch.npu.current_stream() == torch.npu.default_stream()


@pytest.mark.slow
def test_task_queue_2():
    with World(2, "hccl", before_init=use_task_queue_2) as world:
        world.run(generate_under_task_queue_2)


@pytest.mark.on(npu(2))
def test_fc1s_fused_prefill_stays_outside_the_graph(tp):
    whole = tiny("qwen3", eos_token_id=None, num_key_value_heads=2, **WIDE).half().float()
    config = Config(graph="on", fc1_min_tokens=8, fusion="on")
    model = flashcomm.parallelize(copy.deepcopy(whole).half(), config=config).npu()
    got, recorder = record(model, tp, **prompt(new=4), **WITH_LOGITS)
    expected = whole.generate(**prompt(new=4), **WITH_LOGITS)
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_matches(torch.stack(got.logits), torch.stack(expected.logits), tolerance=5e-3)
    assert any("ReduceScatter" in call["entry"] for call in fused_among(recorder.segments[0]))
    assert {call["entry"] for call in fused_among(recorder.graph)} == {"aclnnMatmulAllReduce"}


@pytest.mark.on(npu(3))
@pytest.mark.parametrize("ep_size", [1, 3])
def test_each_replay_routes_its_own_tokens_to_experts(tp, ep_size):
    whole, model = pair("qwen3_moe", Config(graph="on", fc1="on", ep_size=ep_size))
    assert check(whole, model, tp, **prompt(batch=3)) == (1, 3)


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_w8a8_replays_what_it_computes_eagerly(tp):
    whole, options = tiny("qwen3_moe", eos_token_id=None, scale=0.1).half(), {**prompt(), **WITH_LOGITS}
    eager, captured = (
        flashcomm.parallelize(copy.deepcopy(whole), config=Config(quantization="w8a8_dynamic", graph=graph)).npu()
        for graph in ("off", "on")
    )
    (expected, _), (got, recorder) = record(eager, tp, **options), record(captured, tp, **options)
    assert recorder.counts(-1).launches[REPLAY] == 1
    assert torch.equal(torch.stack(got.logits).cpu(), torch.stack(expected.logits).cpu())


@pytest.mark.on(npu(2))
def test_experts_that_read_back_run_eagerly(tp):
    """torch_npu's grouped matmul has no W8A8 with a float32 result."""
    eager, model = (pair("qwen3_moe", Config(quantization="w8a8_dynamic", graph=graph))[1] for graph in ("off", "on"))
    with says(tp, "the step reads back"):
        assert record(model, tp, **prompt())[0].tolist() == record(eager, tp, **prompt())[0].tolist()


@pytest.mark.slow
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", sorted(MODEL_TYPES & PUBLISHED.keys()))
def test_other_families(tp, family):
    assert check(*pair(family), tp, **prompt()) == (1, 3)


@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_step_is_one_synchronization_the_replay_and_sampling(tp, family):
    whole, model = pair(family)
    _, recorder = record(model, tp, **prompt(), eos_token_id=1)
    assert check(whole, model, tp, **prompt(seed=1)) == (0, 4)
    for index in (3, 4):
        counts, entries = recorder.counts(index), [call["entry"] for call in recorder.segments[index]]
        assert (counts.synchronizations, counts.bytes_to_device) == (1, 0)
        # From the verdict on stopping to the next logits: the token goes in, and transformers copies the logits out.
        assert entries[entries.index("aclrtMemcpy") + 1 :] == ["aclnnInplaceCopy", REPLAY, "aclnnInplaceCopy"]
        assert set(counts.launches) <= SAMPLING | {REPLAY}
        assert [call["bytes"] for call in recorder.segments[index] if call.get("group")] == [2 * 8, 2]

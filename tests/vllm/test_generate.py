"""Whole engines give stock vLLM's tokens and log-probabilities, and the profiler shows which ops ran."""

import platform
from unittest import mock

import pytest
import torch

from checkpoints import BLOCKS, LAYERS, save_adapter, save_w8a8
from engines import MIN_TOKENS, PROMPTS, assert_same, fresh_ranks, generate, own_ops, plugin_log, serve_prompts, start

TOOK = f"flashcomm took {BLOCKS} of {BLOCKS} row-parallel layers, on shm; {BLOCKS} sum in the next norm"
NO_FC1 = "no FC1 in steps of up to 37 tokens: it gains nothing where the ranks share memory"
FC1 = f"{TOOK}; FC1 from {MIN_TOKENS} tokens"
FUSED_FC1 = f"{FC1}; {BLOCKS - 1} column-parallel layers gather their input; 2 other layers use its matmul"
BF16_TOLERANCE = 0.15  # two or three steps of a bfloat16 logit; a wrong row is off by 1 or more


def sharded_ops(run):
    long, short = run.count_steps()
    return {"reduce_scatter": BLOCKS * long, "all_gather": BLOCKS * long, "all_reduce_norm": BLOCKS * short}


def fused_ops(run, columns=BLOCKS - 1):
    long, short = run.count_steps()
    gathers = {"all_gather_mm": columns * long, "all_gather": (BLOCKS - columns) * long}
    return {"mm_reduce_scatter": BLOCKS * long, "mm_all_reduce_norm": BLOCKS * short, **gathers}


def check(runs, stock, ops, line, tolerance=1e-4):
    assert_same(runs, stock, tolerance)
    assert [own_ops(run, stock) for run in runs] == [ops, ops]
    assert [run.log for run in runs] == [[line], []]


def test_the_requests_cover_chunked_prefill_mixed_steps_and_the_prefix_cache(expected, qwen2):
    run = expected(qwen2)
    assert run.steps[:3] == [[37], [37], [9]]
    assert [1, 9] in run.steps  # decode and prefill, of MIN_TOKENS together
    assert run.cached == [0, 0, 64]
    assert all(len(set(tokens)) > 2 for tokens in run.tokens), "tokens that repeat would prove little"


def test_by_default_each_sum_is_fused_with_its_norm(plugged, expected, qwen2):
    stock = expected(qwen2)
    line = f"{TOOK}; {NO_FC1}; {BLOCKS} keep vLLM's matmul: it is faster here"
    check(plugged.run(generate, qwen2), stock, {"all_reduce_norm": BLOCKS * len(stock.steps)}, line)


def _generate_as_if_vllm_had_shm(model):
    from vllm.distributed import get_tp_group

    start(model)
    get_tp_group().device_communicator.dist_module = mock.Mock(wraps=torch.distributed)
    return generate(model)


def test_without_its_matmul_it_leaves_all_to_vllms_shared_memory(expected, qwen2):
    with fresh_ranks("1") as ranks:
        run, _ = ranks.run(_generate_as_if_vllm_had_shm, qwen2)
    left = f"left {BLOCKS}: vLLM's own shared memory is faster here"
    assert run.log == [f"flashcomm took 0 of {BLOCKS} row-parallel layers; {left}"]
    assert run._replace(log=[]) == expected(qwen2)


def _count_local_matmuls(model, reloads, **settings):
    from vllm import SamplingParams

    with plugin_log() as log:
        llm = start(model, **settings)
    if reloads:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})
    run = serve_prompts(llm)._replace(log=log)
    calls = []
    for tokens in (32, 33):
        with torch.autograd.profiler.profile() as profile:
            llm.generate({"prompt_token_ids": [tokens] * tokens}, SamplingParams(max_tokens=1, detokenize=False))
        calls.append(sum(event.name() == "flashcomm::_local_mm" for event in profile.kineto_results.events()))
    return run, calls


@pytest.mark.parametrize("mode", ["eager", "reloaded", "compiled"])
def test_on_amds_cpus_the_matmul_is_ours_for_few_rows_and_vllms_for_many(expected, qwen2, mode):
    stock = expected(qwen2)
    with fresh_ranks("1", zen=(0, 1)) as ranks:
        runs, calls = zip(
            *ranks.run(_count_local_matmuls, qwen2, mode == "reloaded", enforce_eager=mode != "compiled"), strict=True
        )
    line = f"{TOOK}; {NO_FC1}; {2 * BLOCKS + 1} other layers use its matmul up to 32 rows"
    check(runs, stock, {"all_reduce_norm": BLOCKS * len(stock.steps)}, line)
    assert calls == 2 * ([2 * BLOCKS + 1, 1],)  # the head is given one row


def _generate_with_little_memory(model):
    from vllm.utils import cpu_resource_utils as resources

    start(model)  # so that vLLM's own modules have imported the real function
    weights = (model / "model.safetensors").stat().st_size
    with mock.patch.object(resources, "get_memory_node_info", return_value=resources.MemoryNodeInfo(3 * weights, 0)):
        return generate(model).log


def test_the_weights_are_kept_twice_only_if_both_fit_in_half_the_memory(qwen2):
    with fresh_ranks("1", zen=(0, 1)) as ranks:
        log, _ = ranks.run(_generate_with_little_memory, qwen2)
    assert log == [f"{TOOK}; {NO_FC1}; {BLOCKS} keep vLLM's matmul: it is faster here"]


def _generate_without_16_bit_instructions(model):
    with mock.patch.multiple(torch.cpu, _is_avx512_bf16_supported=lambda: False, _is_amx_tile_supported=lambda: False):
        return generate(model, dtype="bfloat16")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the rule is for x86")
def test_every_matmul_is_ours_in_a_type_that_the_cpu_lacks(plugged, expected, qwen2):
    stock, line = expected(qwen2, dtype="bfloat16"), f"{TOOK}; {NO_FC1}; {BLOCKS + 1} other layers use its matmul"
    runs = plugged.run(_generate_without_16_bit_instructions, qwen2)
    check(runs, stock, {"mm_all_reduce_norm": BLOCKS * len(stock.steps)}, line, BF16_TOLERANCE)


def test_hosts_with_unlike_cpus_choose_one_matmul(expected, qwen2):
    stock = expected(qwen2)
    line = f"{FC1}; {BLOCKS} keep vLLM's matmul: it is faster here".replace("on shm", "on ucx")
    with fresh_ranks("1", hosts="01", zen=(0,), FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS) as ranks:
        check(ranks.run(generate, qwen2), stock, sharded_ops(stock), line)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_fc1(sharded, expected, models, family):
    stock = expected(models(family))
    line = f"{FC1}; {BLOCKS} keep vLLM's matmul: it is faster here"
    check(sharded.run(generate, models(family)), stock, sharded_ops(stock), line)


@pytest.mark.parametrize("implementation", ["vllm", "transformers"])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_fc1_with_fused_matmuls(fused, expected, models, mode, implementation):
    stock = expected(models("llama"))
    runs = fused.run(generate, models("llama"), enforce_eager=mode == "eager", model_impl=implementation)
    check(runs, stock, fused_ops(stock), FUSED_FC1)


def test_each_setting_has_its_own_cached_graph(stock, sharded, expected, qwen2):
    stock.run(generate, qwen2, enforce_eager=False)
    want = expected(qwen2)
    first = sharded.run(generate, qwen2, enforce_eager=False)
    with fresh_ranks("1", FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS) as ranks:
        second = ranks.run(generate, qwen2, enforce_eager=False)
    assert [run.replayed for run in first + second] == [False, False, True, True]
    assert_same(first + second, want)
    assert [own_ops(run, want) for run in first + second] == [sharded_ops(want)] * 4


def test_fc1_on_shards_even_one_token(expected, qwen2):
    stock = expected(qwen2)
    with fresh_ranks("1", FLASHCOMM_FC1="on", FLASHCOMM_FUSION="off") as ranks:
        runs = ranks.run(generate, qwen2)
    ops = dict.fromkeys(["reduce_scatter", "all_gather"], BLOCKS * len(stock.steps))
    check(runs, stock, ops, f"{TOOK}; FC1 in every step; {BLOCKS} keep vLLM's matmul: fusion is off")


def test_across_hosts(expected, qwen2):
    stock = expected(qwen2)
    with fresh_ranks("1", hosts="01", FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS, FLASHCOMM_FUSION="on") as ranks:
        check(ranks.run(generate, qwen2), stock, fused_ops(stock), FUSED_FC1.replace("on shm", "on ucx"))


def test_the_int8_wire(expected, qwen2):
    with fresh_ranks("1", hosts="01", FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS, FLASHCOMM_WIRE="int8") as ranks:
        first, second = ranks.run(generate, qwen2)
    assert (first.tokens, first.logprobs) == (second.tokens, second.logprobs)
    scored = len(PROMPTS[0]) - 1
    error = torch.tensor(first.logprobs[:scored]) - torch.tensor(expected(qwen2).logprobs[:scored])
    assert 1e-3 < error.abs().max() < 0.1


def test_qwen3_5(fused, expected, models):
    model, settings = models("qwen3_5_text"), {"dtype": "bfloat16", "enable_prefix_caching": False}
    stock = expected(model, **settings)
    line = FUSED_FC1.replace("2 other", "3 other")  # a recurrent block has two column-parallel layers
    check(fused.run(generate, model, **settings), stock, fused_ops(stock), line, BF16_TOLERANCE)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text"])
def test_the_attention_blocks_of_mixtures_of_experts(fused, expected, models, family):
    is_hybrid = family == "qwen3_5_moe_text"
    settings = {"dtype": "bfloat16", "enable_prefix_caching": False} if is_hybrid else {}
    stock, runs = expected(models(family), **settings), fused.run(generate, models(family), **settings)
    assert_same(runs, stock, BF16_TOLERANCE if is_hybrid else 1e-4)
    long, short = stock.count_steps()
    attention = {"mm_reduce_scatter": LAYERS * long, "mm_all_reduce_norm": LAYERS * short}
    gathers = {"all_gather_mm": long, "all_gather": (BLOCKS - 1) * long}
    assert own_ops(runs[0], stock) == attention | gathers | {"all_reduce": LAYERS * (long + short)}
    assert f"{LAYERS} sum in the next norm; FC1 from" in runs[0].log[0]


def test_a_w8a8_checkpoint(fused, expected, models, tmp_path):
    model = save_w8a8(tmp_path, models("llama"))
    stock, line = expected(model), f"{FC1}; 1 other layers use its matmul"  # the head
    line += f"; {BLOCKS} keep vLLM's matmul: quantised by CompressedTensorsLinearMethod"
    # A last bit can round an activation to the next of its 255 levels.
    check(fused.run(generate, model), stock, sharded_ops(stock), line, tolerance=0.05)


def test_lora(fused, expected, qwen2, tmp_path):
    settings = {"adapter": save_adapter(tmp_path), "dtype": "bfloat16"}
    stock, line = expected(qwen2, **settings), f"{FC1}; {BLOCKS} keep vLLM's matmul: LoRA is enabled"
    effect = torch.tensor(stock.logprobs[:80]) - torch.tensor(expected(qwen2).logprobs[:80])
    assert effect.abs().max() > 5 * BF16_TOLERANCE
    check(fused.run(generate, qwen2, **settings), stock, sharded_ops(stock), line, BF16_TOLERANCE)


def test_an_unknown_model_keeps_its_norms(fused, expected, models):
    stock = expected(models("gpt2"))
    line = f"flashcomm took {BLOCKS} of {BLOCKS} row-parallel layers, on shm; "
    line += "no FC1 or fused norm: GPT2LMHeadModel is not a known model"
    check(fused.run(generate, models("gpt2")), stock, {"mm_all_reduce": BLOCKS * len(stock.steps)}, line)

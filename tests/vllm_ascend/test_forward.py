"""Whole forward passes in the real vllm-ascend, on two ranks, with and without the plug-in.

From 0.35 on, vLLM runs Qwen2 and Llama on transformers' classes, and Qwen3 on its own.
"""

from collections import Counter
from importlib.metadata import version

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models import LAYERS, logits, random_model, save_w8a8
from workers import run

BLOCKS = 2 * LAYERS
ON = {"FLASHCOMM_VLLM": "1"}
FC1 = ON | {"FLASHCOMM_FC1_MIN_TOKENS": "16"}
FUSED_FC1 = FC1 | {"FLASHCOMM_FUSION": "on"}
TOOK_ALL = f"flashcomm took {BLOCKS} of {BLOCKS} row-parallel layers, on ascend"
LEFT_ALL = f"flashcomm took 0 of {BLOCKS} row-parallel layers; left {BLOCKS}"
SHARDED = f"{TOOK_ALL}; {BLOCKS} sum in the next norm; FC1 from 16 tokens"
# The logits reach 4 to 5, where neighbouring values are 2^-8 apart in float16 and 2^-5 in bfloat16.
FLOAT16, W8A8 = 0.012, 0.25
IS_0_23 = version("vllm-ascend") == "0.23.0"
COMPILED = pytest.mark.skipif(IS_0_23, reason="0.23's compiler is for torch 2.10, and fails on 2.13")
QWEN2 = pytest.mark.skipif(IS_0_23, reason="0.23's own Qwen2 ignores this model's head_dim")
QWEN3_5 = pytest.mark.skipif(IS_0_23, reason="0.23 has no Qwen3.5 for text alone")
EAGER_AND_COMPILED = pytest.mark.parametrize(
    "eager", [True, pytest.param(False, marks=COMPILED)], ids=["eager", "compiled"]
)


def assert_close(actual, expected, tolerance=FLOAT16):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def collectives(calls):
    """Those of one step, without the sum of the embedding and the gather of the logits, which stay vllm-ascend's."""
    names = [call["entry"].removesuffix("V2") for call in calls if call.get("group") and "Init" not in call["entry"]]
    assert (names[0], names[-1]) == ("HcclAllReduce", "HcclAllGather")
    return Counter(names[1:-1])


def plugged(folder, environment, **settings):
    first, second = run(folder, environment, **settings)
    for ours, theirs in zip(first.logits, second.logits, strict=True):
        assert_array_equal(ours, theirs)
    assert list(map(collectives, first.calls)) == list(map(collectives, second.calls))
    return first


def assert_compiled(seen, folder):
    """npugraph_ex has generated code that calls our op, and the decode step was the replay of a graph."""
    sources = [path.read_text() for path in folder.glob("cache/**/artifact_*")]
    assert any("npugraph_ex" in source and "flashcomm._sum_norm" in source for source in sources)
    assert "aclmdlRIExecuteAsync" in [call["entry"] for call in seen.calls[1]]


@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=QWEN2), "qwen3"])
def test_stock_equals_transformers_on_the_cpu(stock, checkpoint, family):
    seen = stock(checkpoint(family), enforce_eager=True)
    assert_close(seen.logits, logits(random_model(family)))
    assert seen.log == []
    assert [collectives(calls) for calls in seen.calls] == 3 * [{"HcclAllReduce": BLOCKS}]


@QWEN2
@pytest.mark.each_chip
@EAGER_AND_COMPILED
def test_qwen2_equals_stock_and_reaches_the_fused_ops(chip, stock, checkpoint, eager):
    check_fused_fc1(chip, stock, checkpoint("qwen2"), eager)


@EAGER_AND_COMPILED
def test_qwen3_equals_stock_and_reaches_the_fused_ops(chip, stock, checkpoint, eager):
    check_fused_fc1(chip, stock, checkpoint("qwen3"), eager)


def check_fused_fc1(chip, stock, folder, eager):
    seen = plugged(folder, FUSED_FC1, enforce_eager=eager)
    assert seen.log == [f"{SHARDED}; {BLOCKS - 1} column-parallel layers gather their input"]
    assert_close(seen.logits, stock(folder, enforce_eager=True).logits)

    prefill, decode, mixed = map(collectives, seen.calls)
    fused = {"aclnnMatmulReduceScatter": BLOCKS, "aclnnAllGatherMatmul": BLOCKS - 1, "HcclAllGather": 1}
    assert prefill == mixed == fused
    assert decode == {"aclnnMatmulAllReduce" if chip == "A2" else "HcclAllReduce": BLOCKS}
    if not eager:
        assert_compiled(seen, folder)


def _pose_as_an_unseen_release():
    from flashcomm.integrations.vllm import _proof

    _proof._TESTED.clear()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_it_proves_itself_on_an_unseen_release(stock, checkpoint, family):
    seen = plugged(checkpoint(family), FUSED_FC1, before=_pose_as_an_unseen_release, enforce_eager=True)
    assert seen.log == [f"{SHARDED}; {BLOCKS - 1} column-parallel layers gather their input; proved on this model"]
    assert_close(seen.logits, stock(checkpoint(family), enforce_eager=True).logits)


def test_the_switch_alone_leaves_short_steps_unsharded(stock, checkpoint):
    seen = plugged(checkpoint("qwen2"), ON, enforce_eager=True)
    assert seen.log[0].startswith(f"{TOOK_ALL}; {BLOCKS} sum in the next norm; no FC1 in steps of up to 256 tokens")
    assert_close(seen.logits, stock(checkpoint("qwen2"), enforce_eager=True).logits)
    assert [collectives(calls) for calls in seen.calls] == 3 * [{"HcclAllReduce": BLOCKS}]


def test_nz_weights_with_biases(checkpoint):
    seen = plugged(checkpoint("llama"), FUSED_FC1, enforce_eager=True, additional_config={"weight_nz_mode": 2})
    assert_close(seen.logits, logits(random_model("llama")))
    scatters = [call for call in seen.calls[0] if "ReduceScatter" in call["entry"]]
    assert [call["w_format"] for call in scatters] == BLOCKS * ["NZ"]


def test_w8a8_with_a_bias_in_its_norms_keeps_its_matmul_and_is_sharded(stock, checkpoint):
    folder, settings = checkpoint("qwen2", save_w8a8), {"enforce_eager": True, "dtype": "bfloat16"}
    seen = plugged(folder, FC1, **settings)
    assert seen.log == [f"{SHARDED}; {BLOCKS} keep vLLM's matmul: quantised by AscendLinearMethod"]
    assert_close(seen.logits, stock(folder, **settings).logits, W8A8)
    assert collectives(seen.calls[0]) == {"HcclReduceScatter": BLOCKS, "HcclAllGather": BLOCKS}
    assert sum(call["entry"] == "aclnnQuantMatmulWeightNz" for call in seen.calls[0]) == 2 * BLOCKS


@QWEN3_5
def test_qwen3_5_on_vllm_ascends_own_layer(checkpoint):
    seen = plugged(checkpoint("qwen3_5_text"), FUSED_FC1, enforce_eager=True)
    assert_close(seen.logits, logits(random_model("qwen3_5_text")))
    assert collectives(seen.calls[0])["aclnnMatmulReduceScatter"] == BLOCKS


SLEEP = {"enable_sleep_mode_extra_cleanup": True} if IS_0_23 else {"rl_config": {"sleep_mode_extra_cleanup": True}}
FEATURES = {"sleep": ("qwen3" if IS_0_23 else "qwen2", SLEEP, "vllm-ascend replaces the process group after sleep")}
if not IS_0_23:
    FEATURES |= {
        "sequence parallelism": (
            "qwen3_5_text",
            {"enable_flashcomm1": True},
            "vllm-ascend's own sequence parallelism is on",
        ),
        "int8 all-reduce": (
            "qwen2",
            {"quantized_all_reduce_config": {"enable": True}},
            "vllm-ascend quantises its all-reduce",
        ),
    }


@pytest.mark.parametrize(("family", "feature", "reason"), FEATURES.values(), ids=list(FEATURES))
def test_it_gives_way_to_a_feature_of_vllm_ascend(checkpoint, family, feature, reason):
    seen, _ = run(checkpoint(family), FUSED_FC1, enforce_eager=True, additional_config=feature)
    assert seen.log == [f"{LEFT_ALL}: {reason}"]
    assert_close(seen.logits, logits(random_model(family)))


@QWEN3_5
def test_it_leaves_the_norms_that_vllm_ascend_fuses_with_quantisation(checkpoint):
    seen = plugged(checkpoint("qwen3_5_text", save_w8a8), FC1, enforce_eager=True, dtype="bfloat16")
    assert seen.log == [f"{LEFT_ALL}: vllm-ascend fuses this model's norms with quantisation"]
    assert collectives(seen.calls[0]) == {"HcclAllReduce": BLOCKS}


def _give_the_mlp_ops_of_its_own():
    """vllm-ascend does this only across data-parallel ranks. Here its ops get the tensor-parallel group."""
    from vllm_ascend.ops import linear_op

    linear_op.mlp_tp_enable, linear_op.get_mlp_tp_group = lambda: True, linear_op.get_tp_group


def test_it_leaves_a_layer_that_has_an_op_of_vllm_ascends(checkpoint):
    seen = plugged(checkpoint("qwen3"), FUSED_FC1, before=_give_the_mlp_ops_of_its_own, enforce_eager=True)
    why = "vllm-ascend runs MLPRowParallelOp"
    took = f"flashcomm took {LAYERS} of {BLOCKS} row-parallel layers, on ascend"
    assert seen.log == [f"{took}; no FC1 or fused norm: {why}; left {LAYERS}: {why}"]
    assert_close(seen.logits, logits(random_model("qwen3")))
    assert collectives(seen.calls[0])["aclnnMatmulAllReduce"] == LAYERS

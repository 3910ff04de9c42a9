"""Weights of a few bits on the NPU, against the real weights that their files stand for."""

import pytest
import torch
import transformers

import flashcomm
from cann import take_calls
from flashcomm import Config
from flashcomm.layers import MergedColumnParallelLinear
from npu_ranks import npu
from packed_models import assert_near, calm, write_gguf, write_grouped
from quantized_models import prefill_and_step
from reference import randn
from tiny_models import token_ids

IDS = token_ids(2, 5)
MATMUL = "aclnnWeightQuantBatchMatmulV2"


def logits_and_matmuls(model):
    take_calls()
    logits = prefill_and_step(model, IDS.npu()).cpu()
    return logits, sum(call["entry"] == MATMUL for call in take_calls())


@pytest.mark.each_chip
@pytest.mark.on(npu(3))
@pytest.mark.parametrize(("fc1", "dtype"), [("on", "float16"), ("off", None)])
def test_a_gguf_of_every_type(tp, fc1, dtype, tmp_path):
    file = write_gguf(tmp_path / f"{tp.rank}.gguf", tied=dtype is None)
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    model = flashcomm.from_pretrained(file, config=Config(fc1=fc1), dtype=dtype)
    got, matmuls = logits_and_matmuls(model)
    assert_near(got, whole(IDS).logits.detach(), 0.02)
    assert matmuls >= 2 * (2 * 4 + 1)
    assert {each.dtype for each in model.parameters() if each.dim() > 1} == {torch.int8, torch.int32}
    assert {route.wire for route in flashcomm.explain(model, IDS.shape).routes.values()} == {"exact"}


@pytest.fixture(params=[("llama", "awq"), ("qwen3_moe", "gptq")], ids="-".join)
def grouped(request, tmp_path):
    """A checkpoint's folder, and its logits."""
    sizes = {"num_hidden_layers": 1, "mlp_only_layers": []}
    return tmp_path, write_grouped(tmp_path, *request.param, scattered="gptq" in request.param, **sizes)(
        IDS
    ).logits.detach()


@pytest.mark.on(npu(2))
def test_groups_biases_and_experts_in_activation_order(tp, grouped):
    folder, expected = grouped
    got, matmuls = logits_and_matmuls(flashcomm.from_pretrained(folder, config=Config(fc1="on"), dtype="float16"))
    assert_near(got, expected, 0.01)
    assert matmuls >= 8


@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_int4_is_what_it_is_on_the_cpu(tp, family):
    config, gloo = Config(quantization="int4"), torch.distributed.new_group(backend="gloo")
    expected = flashcomm.parallelize(calm(family), gloo, config)(IDS).logits
    got, matmuls = logits_and_matmuls(flashcomm.parallelize(calm(family).half(), config=config).npu())
    assert_near(got, expected)
    assert matmuls >= 2 * (2 * 4 + 1)


@pytest.mark.on(npu(2))
def test_a_layer_that_is_loaded_and_wider_than_the_op_takes(tp):
    sizes = [140_000, 6]
    layer = MergedColumnParallelLinear(32, sizes, dtype=torch.float16, device="npu", config=Config(quantization="int4"))
    weights, x = [randn(size, 32, seed=size) for size in sizes], randn(2, 32, seed=0)
    for part, weight in enumerate(weights):
        layer.load_weight("weight", weight, part)
    expected = torch.cat([x @ weight.chunk(2)[tp.rank].T for weight in weights], 1)
    assert_near(layer(x.half().npu()).cpu(), expected, 0.1)

"""Quantised checkpoints on the NPU."""

import pytest
import torch

import flashcomm
from cann import take_calls
from flashcomm import Config
from flashcomm.hf.loading import load_unsharded
from npu_ranks import fused_among, npu
from quantized_models import (
    DYNAMIC,
    FLOAT,
    STATIC,
    assert_same_logits,
    float64_model,
    prefill_and_step,
    write_compressed,
    write_modelslim,
)
from reference import randn
from tiny_models import assert_matches, tiny, token_ids

# Large enough for the fused ops on two ranks.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
WIDE |= {"head_dim": 64, "num_hidden_layers": 1, "scale": 0.05}
CASES = {
    "static": ("llama", WIDE, write_modelslim, {"down": DYNAMIC, "_proj": STATIC}, {"smoothed": True}),
    "moe": ("qwen3_moe", {}, write_modelslim, {"experts": DYNAMIC, "_proj": STATIC}, {}),
    "ct-asymmetric": ("qwen3_moe", {}, write_compressed, {"_proj": STATIC}, {"symmetric": False}),
    "biased-moe": ("qwen3_moe", {}, write_modelslim, {"_proj": DYNAMIC}, {"smoothed": True}),
    "mixed-moe": (
        "qwen3_moe",
        {},
        write_modelslim,
        {"experts.1": FLOAT, "experts.2.down": DYNAMIC, "experts.3.gate": DYNAMIC, "_proj": STATIC},
        {"smoothed": True, "apart": True},
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for case, (family, sizes, write, rules, options) in CASES.items():
        write(root / case, tiny(family, **sizes), rules, **options)
    return root


def median_error(got, expected):
    return ((got.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def run(tp, folder, ids, fc1, dtype):
    """Our logits, the float64 ones, and the calls to CANN."""
    family, sizes, *_ = CASES[folder.name]
    model = flashcomm.from_pretrained(folder, config=Config(fc1=fc1, fusion="on"), dtype=dtype)
    weights = [tensor for name, tensor in model.state_dict().items() if not name.endswith("flashcomm_shard")]
    assert {tensor.device.type for tensor in weights} == {"npu"}
    take_calls()
    got = model(ids.npu()).logits.cpu()
    return got, float64_model(folder, family, model, tp.size, **sizes)(ids).logits, take_calls()


@pytest.mark.on(npu(2))
@pytest.mark.parametrize(
    ("case", "fc1", "dtype"),
    [
        ("static", "on", torch.float16),
        ("static", "off", torch.bfloat16),
        ("moe", "on", torch.bfloat16),
        ("ct-asymmetric", "off", torch.float16),
    ],
    ids=str,
)
def test_16_bits_take_the_int8_ops(tp, case, fc1, dtype, saved):
    got, expected, calls = run(tp, saved / case, token_ids(3, 3), fc1, dtype)
    # Rounding to 16 bits sends some values to the next int8 step.
    assert median_error(got, expected) <= 0.04
    fused = [call["x_type"] for call in fused_among(calls)]
    assert set(fused) <= {"int8"}
    if case == "static":
        assert len(fused) == (4 if fc1 == "on" else 2)
    assert fc1 == "on" or any(call["entry"].startswith("aclnnQuantMatmul") for call in calls)


@pytest.mark.each_chip
@pytest.mark.on(npu(3))
@pytest.mark.parametrize(
    ("case", "dtype", "ep_size"),
    [
        ("ct-asymmetric", torch.float16, 1),
        ("biased-moe", torch.float16, 3),
        ("mixed-moe", torch.float16, 3),
        ("mixed-moe", torch.bfloat16, 1),
    ],
    ids=str,
)
def test_static_biased_and_mixed_experts_neither_read_nor_wait(tp, case, dtype, ep_size, saved):
    def experts_of(model):
        return next(module for name, module in model.named_modules() if name.endswith(".experts"))

    def without_reading(model):
        inputs = [tensor.npu() for tensor in (x, choices, weights)]
        take_calls()
        result = experts_of(model)(*inputs)
        assert not [call for call in take_calls() if "Synchronize" in call["entry"] or "Memcpy" in call["entry"]]
        return result.cpu().float()

    split = flashcomm.from_pretrained(saved / case, config=Config(ep_size=ep_size), dtype=dtype)
    whole = experts_of(float64_model(saved / case, "qwen3_moe", split, tp.size, ep_size))
    x, weights = randn(11, 36, seed=0, dtype=dtype), randn(11, 2, seed=1, dtype=dtype)
    choices = randn(11, whole.num_experts, seed=2).topk(2).indices
    expected = whole(x.double(), choices, weights.double())
    assert_matches(sum(tp.gather(without_reading(split))), expected, 0.02)
    if ep_size > 1:  # which leaves each expert whole, as in a model that is moved once it is loaded
        assert_matches(without_reading(load_unsharded(saved / case, dtype).npu()), expected, 0.02)


@pytest.mark.on(npu(2))
def test_stacked_experts_save_and_load_the_state_that_the_cpu_has(tp, saved):
    def logits_of(model):
        return model(token_ids(1, 5).npu()).logits.cpu()

    model = load_unsharded(saved / "mixed-moe", torch.float16)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    expected = logits_of(model.npu())
    assert model.state_dict().keys() == stored.keys()
    assert all(torch.equal(tensor.cpu(), stored[name]) for name, tensor in model.state_dict().items())
    model.load_state_dict({name: tensor * 2 if ".experts." in name else tensor for name, tensor in stored.items()})
    assert not torch.equal(logits_of(model), expected)
    model.load_state_dict(stored)
    assert torch.equal(logits_of(model), expected)


@pytest.mark.on(npu(2))
def test_on_the_fast_route_only_a_dynamic_layer_takes_the_int8_wire(tp, saved):
    config = Config(fc1="on", fusion="off", wire="int8", overlap="off")
    model = flashcomm.from_pretrained(saved / "static", config=config, dtype=torch.float16)
    assert set(flashcomm.explain(model).layers.values()) == {"fast route"}
    ids = token_ids(4, 40).npu()
    routes = flashcomm.explain(model, ids.shape).routes
    assert [name.rpartition(".")[2] for name, route in routes.items() if route.wire == "int8"] == ["down_proj"]
    take_calls()
    model.model(ids)
    assert [call["entry"] for call in take_calls()].count("HcclAlltoAll") == 1


@pytest.mark.on(npu(2))
@pytest.mark.parametrize(("kind", "fc1"), [(STATIC, "on"), (DYNAMIC, "off")])
def test_gated_delta_layers_in_a_prefill_and_a_step(tp, kind, fc1, tmp_path):
    family, ids = "qwen3_5_text", token_ids(7, 4)
    folder = write_modelslim(tmp_path / str(tp.rank), tiny(family, scale=0.1), {"_proj": kind}, smoothed=True)
    single, half = (flashcomm.from_pretrained(folder, config=Config(fc1=fc1), dtype=t) for t in ("float32", "float16"))
    assert set(flashcomm.explain(half).layers.values()) == {"fast route"}
    assert half.model.layers[0].linear_attn.in_proj.weight.dtype == torch.int8
    expected = float64_model(folder, family, single, tp.size)(ids).logits
    assert_same_logits(prefill_and_step(single, ids.npu()), expected)
    # In 16 bits many values round to the next int8 step. The measure is what that costs the unsharded model on a CPU.
    on_cpu = median_error(load_unsharded(folder, "float16")(ids).logits, float64_model(folder, family)(ids).logits)
    assert median_error(prefill_and_step(half, ids.npu()), expected) <= 1.5 * on_cpu <= 0.1


@pytest.mark.slow
@pytest.mark.on(npu(2, 4))
@pytest.mark.parametrize(
    ("case", "fc1"), [("static", "off"), ("moe", "on"), ("ct-asymmetric", "on"), ("mixed-moe", "off")]
)
def test_float32_equals_float64(tp, case, fc1, saved):
    assert_same_logits(*run(tp, saved / case, token_ids(5, 2), fc1, torch.float32)[:2])

"""A decoder layer's work stays on the NPU, in torch_npu's own ops, and gives what the unsharded model does on a CPU."""

import collections
import copy
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import silu

import flashcomm
from blocks import block_of, run
from cann import take_calls
from flashcomm import Config, ParallelMoE
from flashcomm.hf.sample_run import relative_error
from npu_ranks import CHIP, fused_among, npu
from quantized_models import DYNAMIC, STATIC, assert_same_logits, float64_model, write_modelslim
from reference import randn
from tiny_models import CACHE, assert_matches, tiny, tiny_with_vision, token_ids

W8A8 = "w8a8_dynamic"


def entries(calls):
    """How often each was called, in whichever version torch_npu chose."""
    return collections.Counter(re.sub(r"^aclnn|V\d$", "", call["entry"]) for call in calls)


def launches(function, *args, **kwargs):
    """The result on the CPU, and how often each entry was called for it, which must not have read or waited."""
    flashcomm.warmup()  # so that no comparison of calls falls due
    take_calls()
    result = function(*args, **kwargs)
    calls = take_calls()
    assert not [call for call in calls if "Synchronize" in call["entry"] or "Memcpy" in call["entry"]]
    return result.cpu(), entries(calls)


def routes(model):
    return set(flashcomm.explain(model).layers.values())


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_each_norm_op_is_one_vendor_kernel_after_its_sum(tp):
    """test_norm_ops.py checks their results."""
    x, w, residual = (randn(*shape, seed=0, dtype=torch.bfloat16).npu() for shape in [(5, 24), (24, 24), (5, 24)])
    ops, norm = torch.ops.flashcomm, (residual, w[0])
    flashcomm.warmup(tp.group)
    assert launches(lambda: ops.add_rms_norm(x, *norm, eps=0.1)[0])[1] == {"AddRmsNorm": 1}
    for op, inputs in [(ops.all_reduce_norm, [x]), (ops.mm_all_reduce_norm, [x, w])]:
        _, seen = launches(lambda op=op, inputs=inputs: op(*inputs, *norm, tp.name, eps=0.1)[0])
        assert seen["AddRmsNorm"] == seen["HcclAllReduce"] == 1
        assert not seen.keys() & {"Add", "Mul", "Rsqrt"}


class Router(nn.Module):
    """Gives the choices that it is told to."""

    def forward(self, x):
        return self.weights, self.choices


def experts_in_float64(x, weights, choices, gate_up, down):
    gate, up = torch.einsum("th,tkih->tki", x.double(), gate_up.double()[choices]).chunk(2, -1)
    return torch.einsum("tk,tki,tkhi->th", weights.double(), silu(gate) * up, down.double()[choices])


@pytest.mark.each_chip
@pytest.mark.on(npu(2, 3))
@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [
        (torch.float32, None, 1e-5),
        (torch.bfloat16, None, 0.02),
        (torch.float16, W8A8, 0.03),
        (torch.bfloat16, W8A8, 0.04),
    ],
    ids=str,
)
def test_experts_against_float64(tp, dtype, quantization, tolerance):
    # Of three experts, a rank holds one or two. In the last case, only the last rank's is chosen.
    gate_up, down = (0.3 * randn(*shape, seed=1, dtype=dtype) for shape in [(3, 14, 36), (3, 36, 7)])
    own = slice(tp.rank * 3 // tp.size, (tp.rank + 1) * 3 // tp.size)
    router, config = Router(), Config(quantization=quantization)
    layer = ParallelMoE(router, gate_up[own].npu(), down[own].npu(), first_expert=own.start, config=config)
    for choices in [randn(11, 3, seed=2).topk(2).indices, torch.tensor([[2, 0]]), torch.tensor([[2]])]:
        x, weights = randn(len(choices), 36, seed=3, dtype=dtype), randn(*choices.shape, seed=4, dtype=dtype)
        router.weights, router.choices = weights.npu(), choices.npu()
        got, seen = launches(layer, x.npu())
        assert_matches(got, experts_in_float64(x, weights, choices, gate_up, down), tolerance)
        assert [seen[op] for op in ("MoeInitRouting", "GroupedMatmul", "SwiGlu", "MoeTokenUnpermute")] == [
            1,
            2,
            1,
            1,
        ]
        assert seen["DynamicQuant"] == (2 if quantization else 0)


@pytest.mark.on(npu(2))
def test_a_token_sent_to_no_ranks_expert_becomes_nan(tp):
    router = Router()
    layer = ParallelMoE(router, torch.ones(2, 4, 3).npu(), torch.ones(2, 3, 2).npu(), first_expert=2 * tp.rank)
    router.weights, router.choices = torch.ones(2, 2).npu(), torch.tensor([[0, 3], [1, 4]]).npu()
    assert launches(layer, torch.ones(2, 3).npu())[0].isnan().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.on(npu(3))
@pytest.mark.parametrize("ep_size", [1, 3])
def test_a_block_with_a_shared_expert_of_which_a_rank_holds_nothing(tp, ep_size):
    sizes = {"num_experts": 2, "moe_intermediate_size": 2, "shared_expert_intermediate_size": 2}
    block = block_of("qwen3_5_moe_text", **sizes)
    layer = ParallelMoE.from_module(copy.deepcopy(block), config=Config(ep_size=ep_size)).npu()
    flashcomm.warmup(tp.group)
    for shape in [(1, 1), (2, 7)]:
        x = randn(*shape, 36, seed=1)
        for fc1 in ("on", "off"):
            assert_matches(launches(run, layer, x.npu(), fc1)[0], block(x))


def split(whole, dtype=torch.float32, **options):
    model = flashcomm.parallelize(copy.deepcopy(whole).to(dtype), config=Config(**options)).to("npu")
    assert routes(model) == {"fast route"}
    return model


def logits_of(model, ids, cache, **inputs):
    return model(ids, use_cache=True, **{CACHE: cache}, **inputs).logits


def check_prefill_and_steps(whole, model, cache, tolerance=2e-4):
    """On a batch with left padding. Returns the entries that the last step's layers called."""
    ids, mask = token_ids(2, 7), torch.ones(2, 7, dtype=torch.long)
    mask[1, :2] = 0
    expected = whole(ids, attention_mask=mask).logits
    for start, stop in [(0, 5), (5, 6), (6, 7)]:
        take_calls()
        got = logits_of(model, ids[:, start:stop].npu(), cache, attention_mask=mask[:, :stop].npu())
        seen, real = take_calls(), mask[:, start:stop].bool()
        assert_matches(got.cpu()[real], expected[:, start:stop][real], tolerance)
    return entries(seen)


@pytest.mark.on(npu(2, 3))
@pytest.mark.parametrize("fc1", ["on", "off"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_fast_route_against_the_cpu(tp, family, fc1):
    whole = tiny(family)
    model = split(whole, fc1=fc1, ep_size=tp.size if fc1 == "on" and "moe" in family else 1)
    seen = check_prefill_and_steps(whole, model, transformers.DynamicCache(config=model.config))
    layers = whole.config.num_hidden_layers
    assert seen["RotaryPositionEmbedding"] == (4 if family == "qwen3_moe" else 2)
    assert seen["SwiGlu"] == layers * (2 if family == "qwen3_5_moe_text" else 1)
    if "qwen3_5" in family:
        assert (seen["GemmaRmsNorm"], seen["Convolution"]) == (2 * layers + 2, 2)
    else:  # all but the first norm take a sum with them
        assert seen["AddRmsNorm"] == 2 * layers - 1


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_a_step_on_a_static_cache_reads_and_waits_only_at_its_end(tp, family):
    whole, ids = tiny(family, scale=0.1).half().float(), token_ids(1, 6)
    model, expected = split(whole, torch.float16, fc1="on"), whole(ids).logits
    # So small a Qwen3.5 magnifies rounding. The measure is what float16 costs transformers' own forward.
    tolerance = 3 * relative_error(copy.deepcopy(whole).half()(ids).logits, expected)
    cache = transformers.StaticCache(config=model.config, max_cache_len=9)
    prefill = logits_of(model, ids[:, :5].npu(), cache).cpu()
    token = ids[:, 5:].npu()
    take_calls()
    step, seen = logits_of(model, token, cache), [call["entry"] for call in take_calls()]
    first_wait = next(index for index, entry in enumerate(seen) if "Synchronize" in entry or entry == "aclrtMemcpy")
    assert not [entry for entry in seen[first_wait:] if "RmsNorm" in entry]  # it is the comparison of the calls
    assert_matches(torch.cat([prefill, step.cpu()], 1), expected, tolerance)


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_w8a8_quantises_a_ranks_rows_in_the_norm_and_gathers_int8(tp):
    whole = tiny("llama", scale=0.05).half().float()
    model = split(whole, torch.float16, fc1="on", fusion="off", quantization=W8A8)
    seen = check_prefill_and_steps(whole, model, transformers.DynamicCache(config=model.config), tolerance=0.05)
    assert (seen["RmsNorm"], seen["AddRmsNormDynamicQuant"]) == (1, 3)
    model.model(token_ids(1, 40).npu())
    calls = take_calls()
    # Once they are aligned, a rank has 32 of the 40 rows. It sends their scales, and then a byte for each value.
    assert [call["x_shape"] for call in calls if "RmsNorm" in call["entry"]] == [[32, 36]] * 4
    _vote, *inputs, _output, _comparison = [call["bytes"] for call in calls if call["entry"] == "HcclAllGather"]
    assert inputs == [32 * 4, 32 * 36] * 4


# A family, its sizes, each layer's type by a pattern of its name, and the fused norms that a pass must launch.
CHECKPOINTS = {
    "static": ("llama", {}, {"0.mlp.down": DYNAMIC, "_proj": STATIC}, {"AddRmsNormQuant": 3}),
    "dynamic": ("llama", {}, {"_proj": DYNAMIC}, {"AddRmsNormDynamicQuant": 3}),
    "moe": (
        "qwen3_5_moe_text",
        {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 3 + ["linear_attention"]},
        {"mlp.*_proj": DYNAMIC, "1.self_attn": DYNAMIC, "_proj": STATIC},
        {"AddRmsNormQuant": 1, "AddRmsNormDynamicQuant": 1, "GroupedMatmul": 8},
    ),
}


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_w8a8_checkpoint(tp, case, tmp_path):
    """The dense ones are smoothed, so their norms have a bias."""
    (family, sizes, rules, expected_launches), ids = CHECKPOINTS[case], token_ids(7, 4)
    folder = write_modelslim(tmp_path / str(tp.rank), tiny(family, **sizes), rules, smoothed=case != "moe")
    mask = {"attention_mask": torch.ones(7, 1, 4, 4, dtype=torch.bool).tril().npu()}

    def error(logits):
        return (logits.cpu() - expected).norm() / expected.norm()

    whole_prefills = [(torch.float32, Config(fc1="on")), (torch.float16, Config(fc1="on")), (torch.bfloat16, Config())]
    for dtype, config in [*whole_prefills, (torch.float32, Config(overlap="on"))]:
        model = flashcomm.from_pretrained(folder, config=config, dtype=dtype)
        assert routes(model) == {"fast route"}
        expected = float64_model(folder, family, model, tp.size, **sizes)(ids).logits
        take_calls()
        fast, seen = model(ids.npu(), **mask).logits, entries(take_calls())
        if config.overlap == "on":  # two parts, each with its own rotation
            assert seen["RotaryPositionEmbedding"] == {"llama": 4, "qwen3_5_moe_text": 12}[family]
        if dtype == torch.float32:  # which the fused norms do not take
            assert_same_logits(fast, expected)
            continue
        if CHIP == "A5":  # on CANN 9.1, which has no such kernel for it
            expected_launches = expected_launches | {"AddRmsNormQuant": 0}
        assert {entry: seen[entry] for entry in expected_launches} == expected_launches
        # In 16 bits many values round to the next int8 step. The measure is the general route, which a hook brings.
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            general = model(ids.npu(), **mask).logits
        assert error(fast) <= 1.5 * error(general) <= 0.3


@pytest.mark.on(npu(2))
def test_a_hook_that_changes_a_layers_output_in_place_is_heeded(tp):
    whole, ids = tiny("llama"), token_ids(1, 1)
    model = split(whole, fc1="off")

    def steer(layer, inputs, output=None):
        (inputs[0] if output is None else output)[..., :9] *= 3

    for add_hook in (
        lambda layers: layers[0].register_forward_hook,
        lambda layers: layers[1].register_forward_pre_hook,
    ):
        with add_hook(whole.model.layers)(steer), add_hook(model.model.layers)(steer):
            assert_matches(model(ids.npu()).logits, whole(ids).logits)


@pytest.mark.on(npu(2))
@pytest.mark.parametrize(
    ("fc1", "comm_mode", "fused"),
    [("on", "ai_cpu", ["aclnnAllGatherMatmul", "aclnnMatmulReduceScatter"] * 2), ("off", "aiv", [])],
)
def test_the_fast_route_heeds_comm_mode(tp, fc1, comm_mode, fused):
    """On an A2, aiv has the entries that end in V2, and no all-reduce."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    whole, ids = tiny("llama", scale=0.03, head_dim=64, num_hidden_layers=1, **sizes).half().float(), token_ids(1, 5)
    model = split(whole, torch.float16, fc1=fc1, fusion="on", comm_mode=comm_mode)
    take_calls()
    assert_matches(model(ids.npu()).logits, whole(ids).logits, 5e-3)
    assert [call["entry"] for call in fused_among(take_calls())] == fused


@pytest.mark.on(npu(2))
def test_heads_too_wide_for_the_rotary_kernel(tp):
    whole = tiny("llama", scale=0.05, num_attention_heads=2, num_key_value_heads=2, head_dim=896, num_hidden_layers=1)
    model = split(whole)
    assert not check_prefill_and_steps(whole, model, transformers.DynamicCache())["RotaryPositionEmbedding"]


@pytest.mark.slow
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_generates_as_published_with_a_prompt_of_several_chunks(tp, family):
    whole, ids = tiny_with_vision(family), token_ids(1, 70) % 90
    options = {"max_new_tokens": 3, "do_sample": False}
    assert split(whole, fc1="on").generate(ids.npu(), **options).tolist() == whole.generate(ids, **options).tolist()

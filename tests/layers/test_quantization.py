"""W8A8 in the layers and the models. The int8 ops are in the contract suite."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import flashcomm
from blocks import Collectives, block_of, run
from contract import int8_matrix
from flashcomm import ColumnParallelLinear, Config, ParallelMoE, RowParallelLinear, build_context, shard_sequence
from generation_cases import SMOLLM
from ranks import c10d, shm
from reference import Product, poison_allocator, randn, share_of
from tiny_models import assert_matches, tiny, token_ids


def w8a8(**options):
    return Config(quantization="w8a8_dynamic", **options)


def rounded(x):
    """What quantising each row to int8 leaves of it."""
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return (x / scale).round() * scale


def gathered_types(recorded):
    return [dtype for name, dtype in recorded.calls if name.startswith("all_gather")]


@pytest.mark.on(shm(3) + c10d(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_layers_equal_a_simulation_with_zero_rows_and_dirty_memory(tp, fc1):
    torch.manual_seed(0)
    up, down, x = nn.Linear(24, 12), nn.Linear(12, 24), randn(5, 24, seed=0)
    x[1] = 0
    config = w8a8(fc1=fc1)
    column = ColumnParallelLinear.from_linear(up, tp.group, config=config)
    row = RowParallelLinear.from_linear(down, tp.group, config=config)
    ctx = build_context(5, tp.group, config=config)
    poison_allocator(24, 48, 72, 3, 5)
    with Collectives() as recorded:
        hidden = column(shard_sequence(x, ctx), ctx)
    assert gathered_types(recorded) == [torch.int8] * ctx.enabled

    parts = (rounded(x) @ rounded(up.weight).t() + up.bias).detach().chunk(tp.size, 1)
    assert_close(hidden, parts[tp.rank])
    weights = down.weight.chunk(tp.size, 1)
    expected = sum(rounded(part) @ rounded(weight).t() for part, weight in zip(parts, weights, strict=True)) + down.bias
    assert_close(row(parts[tp.rank], ctx), share_of(expected, tp.rank, tp.size) if ctx.enabled else expected)


@pytest.mark.parametrize(("rows", "k"), [(1, 576), (300, 1031)])
def test_the_cpu_kernel_on_many_panels(rows, k):
    (x, x_scale, real_x), (w, w_scale, real_w) = int8_matrix(rows, k, seed=0), int8_matrix(101, k, seed=1)
    got = torch.ops.flashcomm._local_mm(x, w.t(), None, x_scale, w_scale, torch.float32)
    Product([real_x], [real_w.t()], dtype=torch.float32).check(got)


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_experts_are_quantised_and_the_router_sees_the_input_as_it_is(tp, fc1):
    block, x, seen = block_of("qwen3_5_moe_text"), randn(1, 9, 36, seed=0), []
    expected = block(x)
    layer = ParallelMoE.from_module(block, config=w8a8(ep_size=2))
    layer.gate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ctx = build_context((1, 9), config=Config(fc1=fc1))
    with Collectives() as recorded:
        layer(shard_sequence(x, ctx), ctx)
    assert gathered_types(recorded) == [torch.int8]  # the tokens, or without FC1 the bytes of their routes
    assert torch.equal(seen[0], shard_sequence(x[0], ctx))
    assert_matches(run(layer, x, fc1), expected, tolerance=0.03)


def is_quantised(name):
    return "proj" in name and not name.endswith("bias")


class Simulated(TorchFunctionMode):
    """Runs an unsharded model with its projections' operands rounded."""

    def __init__(self, model):
        super().__init__()
        self.weights = {p.untyped_storage().data_ptr() for name, p in model.named_parameters() if is_quantised(name)}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.linear and args[1].untyped_storage().data_ptr() in self.weights:
            args = rounded(args[0]), rounded(args[1]), *args[2:]
        return function(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.on(shm(1, 3))
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5_moe_text"])  # each kind of block
def test_models(tp, family):
    whole, ids = tiny(family, scale=0.05), token_ids(2, 7)
    on, off = (flashcomm.parallelize(copy.deepcopy(whole), config=w8a8(fc1=fc1)) for fc1 in ("on", "off"))
    for name, parameter in on.named_parameters():
        assert (parameter.dtype == torch.int8) == is_quantised(name), name
    exact = whole(ids).logits
    with Simulated(whole):
        simulated = whole(ids).logits
    if tp.size == 1:
        assert_matches(on(ids).logits, simulated)
    else:  # each rank rounds its own part of a row-parallel input, which costs no more than rounding it whole
        assert (on(ids).logits - exact).norm() < 1.5 * (simulated - exact).norm()
    assert_matches(off(ids).logits, on(ids).logits)
    assert "mm_reduce_scatter" in str(flashcomm.explain(on, (2, 7)))

    other = flashcomm.parallelize(tiny(family, seed=1), config=w8a8()).bfloat16()
    other.load_state_dict(on.state_dict())
    scales = {name: value for name, value in on.state_dict().items() if name.endswith("_scale")}
    assert scales
    assert all(torch.equal(other.state_dict()[name], value) for name, value in scales.items())
    assert other(ids).logits.dtype == torch.bfloat16


@pytest.fixture(scope="module")
def text_and_perplexity():
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt")["input_ids"][:, :512]
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        return ids.tolist(), model(ids, labels=ids).loss.exp().item()


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_smollm2s_perplexity_stays_within_five_percent(tp, text_and_perplexity):
    ids, expected = torch.tensor(text_and_perplexity[0]), text_and_perplexity[1]
    model = flashcomm.from_pretrained(SMOLLM, config=w8a8(), dtype=torch.float32)
    perplexity = model(ids, labels=ids).loss.exp().item()
    print(f"perplexity {perplexity:.3f} against {expected:.3f}")
    assert abs(perplexity / expected - 1) < 0.05

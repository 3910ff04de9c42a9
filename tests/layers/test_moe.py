import collections
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flashcomm
from blocks import Collectives, block_of, run
from flashcomm import Config, ParallelMoE, build_context
from ranks import c10d, shm
from reference import poison_allocator, randn
from tiny_models import assert_matches, tiny, token_ids


def count_collectives(function):
    with Collectives() as recorded:
        function()
    return collections.Counter(name for name, _ in recorded.calls)


@pytest.mark.on(shm(1, 3, 4) + c10d(2))
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_every_split_and_fewer_tokens_than_ranks(tp, family):
    # Four ranks outnumber these experts and their features, so some hold nothing.
    block = block_of(family, num_experts=3, num_local_experts=3, moe_intermediate_size=3)
    for ep_size in (size for size in (1, 2, 3, 4) if tp.size % size == 0):
        layer = ParallelMoE.from_module(block, tp.group, config=Config(ep_size=ep_size))
        assert sum(tp.gather(layer.experts.down_proj.numel())) == block.experts.down_proj.numel()
        for shape in [(1, 0), (1, 1), (1, 2), (1, 3), (3, 23)]:
            x = randn(*shape, 36, seed=1)
            poison_allocator(36, 72)
            for fc1 in ("on", "off"):
                assert_close(run(layer, x, fc1, tp.group), block(x))


class ToExpertZero(nn.Module):
    def forward(self, x):
        return torch.ones(len(x), 1), torch.zeros(len(x), 1, dtype=torch.int32)


def expert_that_gives(value):
    """For an input of one feature that is 1: silu(32) * (1 / 32) is 1."""
    return torch.tensor([[32.0], [1 / 32]]), torch.tensor([[value]])


@pytest.mark.on(shm(2))
@pytest.mark.parametrize(("shared", "expected"), [(None, 2), (10.0, 22)])
def test_routed_and_shared_experts_are_reduced_exactly_once(tp, shared, expected):
    gate_up, down = expert_that_gives(1.0)
    layer = ParallelMoE(ToExpertZero(), gate_up[None], down[None], shared=shared and expert_that_gives(shared))
    ctx, results = build_context(4, config=Config(fc1="on")), []
    assert count_collectives(lambda: results.append(layer(torch.ones(4, 1)))) == {"all_gather": 1, "all_reduce": 1}
    counts = count_collectives(lambda: results.append(layer(torch.ones(2, 1), ctx)))
    assert counts == {"all_gather": 1, "reduce_scatter": 1}
    assert (torch.cat(results) == expected).all()


@pytest.mark.on(shm(2))
def test_a_rank_that_receives_no_tokens_takes_part(tp):
    gate_up, down = expert_that_gives(3.0)
    layer = ParallelMoE(ToExpertZero(), gate_up[None], down[None], first_expert=tp.rank)
    assert all((run(layer, torch.ones(3, 1), fc1) == 3).all() for fc1 in ("on", "off"))


@pytest.mark.on(shm(2))
def test_experts_that_no_rank_holds_are_an_error(tp):
    block, x = block_of("qwen3_moe", num_experts=4, num_local_experts=4), randn(1, 9, 36, seed=0)
    weights = [each.chunk(2)[tp.rank] for each in (block.experts.gate_up_proj, block.experts.down_proj)]
    for fc1 in ("on", "off"):
        with pytest.raises(RuntimeError, match="chose an expert that no rank holds; the ranks hold 0 to 1"):
            run(ParallelMoE(block.gate, *weights), x, fc1)
    for first in (tp.rank, 3 * tp.rank, 2 * tp.rank + 1, 2 * tp.rank - 1):
        with pytest.raises(ValueError, match="must hold each expert exactly once"):
            ParallelMoE(block.gate, *weights, first_expert=first)
    assert_close(ParallelMoE(block.gate, *weights, first_expert=2 * tp.rank)(x), block(x))


@pytest.mark.on(shm(2) + c10d(2))
def test_float16_partial_results_may_exceed_its_range(tp):
    gate_up, down = (each.half() for each in expert_that_gives([40000.0, -40000.0][tp.rank]))
    gate_up[1] *= 2  # so that even one expert's result is out of range
    router = ToExpertZero()
    router.register_forward_hook(lambda module, inputs, result: (2 * result[0], result[1]))
    shared = tuple(each.half() for each in expert_that_gives(1.5))
    layer = ParallelMoE(router, gate_up[None], down[None], tp.group, shared=shared)
    for fc1 in ("on", "off"):
        assert_close(run(layer, torch.ones(3, 1).half(), fc1, tp.group), torch.full((3, 1), 3.0).half())


@pytest.mark.on(shm(2))
def test_float32_input_to_bfloat16_experts_under_autocast(tp):
    block, x = block_of("qwen3_moe").bfloat16(), randn(1, 9, 36, seed=0)
    with torch.autocast("cpu"):
        got, expected = ParallelMoE.from_module(block)(x), block(x)
    assert_close(got, expected, rtol=0, atol=0.02 * expected.abs().max())


@pytest.mark.on(shm(4))
@pytest.mark.parametrize("quantization", [None, "w8a8_dynamic"])
def test_built_then_loaded_equals_copied(tp, quantization):
    block, x = block_of("qwen3_5_moe_text"), randn(1, 9, 36, seed=0)
    config, shared = Config(ep_size=2, quantization=quantization), block.shared_expert
    options = {"shared_intermediate_size": 11, "shared_gate": block.shared_expert_gate, "config": config}
    layer = ParallelMoE.from_sizes(block.gate, 5, 36, 7, **options)
    for expert, (gate_up, down) in enumerate(zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)):
        for projection, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            layer.load_weight("weight", weight, (expert, projection))
    with pytest.raises(RuntimeError, match=r"has not been given 'weight' of \('shared', 'down'\)"):
        layer(x)
    for projection in ("gate", "up", "down"):
        layer.load_weight("weight", getattr(shared, f"{projection}_proj").weight, ("shared", projection))
    assert torch.equal(layer(x), ParallelMoE.from_module(block, config=config)(x))


def altered(block, part, forward):
    """`block`, with a part whose class has the same name but passes its result through `forward`."""
    module = block.get_submodule(part)
    kind = type(module)
    module.__class__ = type(kind.__name__, (kind,), {"forward": lambda *args: forward(kind.forward(*args))})
    return block


@pytest.mark.on(shm(2))
def test_a_block_is_judged_by_what_it_computes(tp):
    torch.manual_seed(0)
    block, x = block_of("qwen3_5_moe_text"), randn(1, 5, 36, seed=0)
    for accepted in (block_of("mixtral"), altered(copy.deepcopy(block), "", lambda y: y)):
        seed = torch.get_rng_state()
        assert_close(ParallelMoE.from_module(accepted)(x), accepted(x))
        assert torch.equal(seed, torch.get_rng_state())
    assert ParallelMoE.from_module(copy.deepcopy(block).to("meta")).experts.down_proj.is_meta

    zeroed, hooked, biased = (copy.deepcopy(block) for _ in range(3))
    zeroed.experts.down_proj.zero_()
    zeroed.shared_expert.down_proj.weight.zero_()
    hooked.experts.act_fn.register_forward_hook(lambda *_: None)
    biased.shared_expert.up_proj.bias = nn.Parameter(torch.zeros(11))
    for refused, message in [
        (block_of("qwen3_moe", hidden_act="gelu"), "experts must use SiLU"),
        (altered(zeroed, "experts", lambda y: 1.02 * y), "computes something else"),
        (altered(copy.deepcopy(block), "shared_expert.act_fn", lambda y: y.clamp(max=30)), "computes something else"),
        (altered(copy.deepcopy(block), "", lambda y: (y, None)), "returns a tuple"),
        (altered(copy.deepcopy(block), "shared_expert.up_proj", lambda y: y), "up_proj is a .* not a plain Linear"),
        (hooked, "experts.act_fn has a forward hook"),
        (biased, "has shared_expert.up_proj.bias, which ParallelMoE would drop"),
        (nn.Linear(2, 2), "is a Linear, not the MoE block"),
    ]:
        with pytest.raises(ValueError, match=message):
            ParallelMoE.from_module(refused)


@pytest.mark.slow
@pytest.mark.on(shm(4))
@pytest.mark.parametrize(("family", "fc1"), [("qwen3_moe", "on"), ("qwen3_moe", "off"), ("qwen3_5_moe_text", "on")])
def test_a_model_with_expert_parallelism_returns_whole_router_logits(tp, family, fc1):
    whole, ids = tiny(family), token_ids(2, 5)
    model = flashcomm.parallelize(copy.deepcopy(whole), config=Config(fc1=fc1, ep_size=2))
    got, expected = (each(ids, labels=ids, output_router_logits=True) for each in (model, whole))
    for field in ("logits", "loss", "aux_loss"):
        assert_matches(got[field], expected[field])
    assert_matches(torch.stack(got.router_logits), torch.stack(expected.router_logits))
    assert "mlp: " in str(flashcomm.explain(model, (2, 5)))


@pytest.mark.on(shm(3))
def test_mistakes_are_named(tp):
    block = block_of("qwen3_moe")
    mistakes = {
        "ep_size is 2, which does not divide": lambda: flashcomm.parallelize(
            tiny("qwen3_moe"), config=Config(ep_size=2)
        ),
        r"gate_up is \[2, 5, 4\]": lambda: ParallelMoE(block.gate, torch.ones(2, 5, 4), torch.ones(2, 4, 3)),
        "last dimension must be 36": lambda: ParallelMoE.from_module(block)(torch.ones(2, 5)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flashcomm
from flashcomm import Config, ParallelMoE, build_context, gather_sequence, shard_sequence
from ranks import c10d, shm
from reference import poison_allocator, randn
from test_models import count_collectives
from tiny_models import assert_matches, tiny, token_ids


def block_of(family, **overrides):
    return tiny(family, **overrides).model.layers[-1].mlp


def run(layer, x, fc1, group=None):
    ctx = build_context(x.shape[:-1], group, config=Config(fc1=fc1))
    return gather_sequence(layer(shard_sequence(x, ctx), ctx), ctx)


@pytest.mark.on(shm(1, 3, 4, 8) + c10d(4))
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_every_split_and_fewer_tokens_than_ranks(tp, family):
    block = block_of(family)
    for ep_size in (size for size in (1, 2, 3, 4, 8) if tp.size % size == 0):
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
    assert count_collectives(lambda: results.append(layer(torch.ones(4, 1)))) == {"all_reduce": 1}
    counts = count_collectives(lambda: results.append(layer(torch.ones(2, 1), ctx)))
    assert counts == {"all_gather": 1, "reduce_scatter": 1}
    assert (torch.cat(results) == expected).all()


@pytest.mark.on(shm(2))
def test_a_rank_that_receives_no_tokens_takes_part(tp):
    gate_up, down = expert_that_gives(3.0)
    layer = ParallelMoE(ToExpertZero(), gate_up[None], down[None], first_expert=tp.rank)
    assert all((run(layer, torch.ones(3, 1), fc1) == 3).all() for fc1 in ("on", "off"))


@pytest.mark.on(shm(4))
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
@pytest.mark.parametrize("fc1", ["on", "off"])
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
        "experts must use SiLU": lambda: ParallelMoE.from_module(block_of("qwen3_moe", hidden_act="gelu")),
        "is a Linear, not the MoE block": lambda: ParallelMoE.from_module(nn.Linear(2, 2)),
        r"gate_up is \[2, 5, 4\]": lambda: ParallelMoE(block.gate, torch.ones(2, 5, 4), torch.ones(2, 4, 3)),
        "last dimension must be 36": lambda: ParallelMoE.from_module(block)(torch.ones(2, 5)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()

"""What an engine uses: layers built from sizes and loaded from whole tensors, and the ops as functions."""

import gc
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from flashcomm import (
    ColumnParallelLinear,
    Config,
    MergedColumnParallelLinear,
    ParallelLMHead,
    ParallelMoE,
    QKVParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    build_context,
    ops,
)
from flashcomm.layers.partition import Partition
from ranks import shm, subgroups
from reference import randn, share_of

EXAMPLE = Path(__file__).parents[2] / "examples/engine_block.py"
W8A8 = Config(quantization="w8a8_dynamic")


@pytest.mark.on(shm(3))
@pytest.mark.parametrize(("heads", "kv_heads", "tied"), [(8, 4, False), (10, 2, True), (4, 1, False)])
def test_the_example_engine_equals_transformers_qwen3(tp, heads, kv_heads, tied):
    sizes = transformers.Qwen3Config(
        vocab_size=101,
        hidden_size=20,
        intermediate_size=31,
        num_hidden_layers=2,
        head_dim=8,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        attention_bias=True,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    reference, ids = transformers.Qwen3ForCausalLM(sizes).requires_grad_(False), torch.randint(101, (2, 7))
    for name, parameter in reference.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.1)
    expected, engine = reference(ids).logits, runpy.run_path(str(EXAMPLE))["Qwen3"]
    for config, tolerance in [(Config(fc1="on"), 1e-5), (Config(fc1="off"), 1e-5), (W8A8, 0.05)]:
        model = engine(sizes, config)
        model.load_weights(reference.named_parameters())  # which lists a tied weight once
        assert_close(model(ids), expected, rtol=0, atol=tolerance * expected.abs().max())
        assert (model.lm_head.weight is model.embed_tokens.weight) == tied
        assert (model.layers[0].mlp.down_proj.weight.dtype == torch.int8) == (config is W8A8)
        assert model.lm_head.weight.dtype == torch.float32


def test_every_query_head_is_on_one_rank_with_its_kv_head():
    for kv_heads, group in [(1, 5), (2, 7), (3, 3), (8, 1), (8, 4)]:
        for ranks in range(1, kv_heads * group + 1):
            shares = Partition(0, (1,) * ranks).unpadded_heads(kv_heads * group, kv_heads)
            assert len(shares) == ranks
            assert [head for heads, *_ in shares for head in heads] == list(range(kv_heads * group))
            for heads, kv, _ in shares:  # as a kernel pairs them
                assert [k for k in kv for _ in range(len(heads) // len(kv))] == [head // group for head in heads]
    assert Partition(0, (1,) * 8).unpadded_heads(32, 2)[5] == (range(20, 24), range(1, 2), (0, 0))


@pytest.mark.on(shm(3))
def test_a_merged_weight_is_split_part_by_part(tp):
    torch.manual_seed(0)
    fused, x = nn.Linear(6, 7 + 2 + 7), randn(2, 3, 6, seed=0)
    edges = [(7 * tp.rank // 3, 7 * (tp.rank + 1) // 3), (2 * tp.rank // 3, 2 * (tp.rank + 1) // 3)]
    parts = zip(fused(x).split([7, 2, 7], -1), [edges[0], edges[1], edges[0]], strict=True)
    expected = torch.cat([part[..., start:stop] for part, (start, stop) in parts], -1)
    assert_close(ColumnParallelLinear.from_linear(fused, output_sizes=[7, 2, 7])(x), expected)
    layer = MergedColumnParallelLinear(6, [7, 2, 7], bias=True)
    for name, tensor in fused.named_parameters():
        layer.load_weight(name, tensor)
    assert_close(layer(x), expected)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("config", [Config(), W8A8], ids=["plain", "w8a8"])
def test_built_then_loaded_equals_copied(tp, config):
    torch.manual_seed(0)
    first, second = (nn.Linear(11, 7, dtype=torch.bfloat16) for _ in range(2))
    for kind in (ColumnParallelLinear, RowParallelLinear):
        with torch.inference_mode():
            built = kind.from_sizes(11, 7, bias=True, dtype=torch.bfloat16, config=config)
        for layer in (built, kind.from_linear(first, config=config)):
            for name, tensor in second.named_parameters():
                layer.load_weight(name, tensor.float())
            assert_close(layer.state_dict(), kind.from_linear(second, config=config).state_dict(), rtol=0, atol=0)


@pytest.mark.on(shm(3))
def test_stored_int8_weights_and_scales(tp):
    torch.manual_seed(0)
    weight, x = torch.randint(-128, 128, (12, 96), dtype=torch.int8), torch.randint(-127, 128, (5, 96)).float()
    weight[:, 1], x[:, ::32] = -128, 127  # each rank's part of x then quantises exactly
    for scale in (torch.rand(12), torch.rand(12, 1).bfloat16(), torch.tensor(0.5)):
        expected = (x.double() @ weight.double().t() * scale.double().flatten()).float()
        row = RowParallelLinear.from_sizes(96, 12, config=W8A8)
        merged = MergedColumnParallelLinear(96, [6, 6], config=W8A8)
        for layer, order in [(row, 1), (merged, -1)]:
            for name, tensor in [("weight", weight), ("weight_scale", scale)][::order]:
                layer.load_weight(name, tensor)
        assert_close(row(x.chunk(3, 1)[tp.rank]), expected, rtol=1e-5, atol=0.02)
        assert_close(merged(x), expected.view(5, 2, 3, 2)[:, :, tp.rank].flatten(1))


@pytest.mark.on(shm(2))
def test_a_layer_runs_only_once_all_of_it_is_loaded(tp):
    def assert_lacks(layer, x, what):
        with pytest.raises(RuntimeError, match=f"has not been given {what};"):
            layer(x)

    qkv, x = QKVParallelLinear(4, 2, 2, 1, bias=True), torch.ones(1, 4)
    qkv.load_weight("bias", torch.ones(8))
    qkv.load_weight("weight", torch.ones(4, 4), "q")
    qkv.load_weight("weight", torch.ones(2, 4), "v")
    qkv.load_state_dict({"bias": torch.ones(6)}, strict=False)
    assert_lacks(qkv, x, "'weight' of 'k'")
    qkv.load_weight("weight", torch.ones(2, 4), "k")
    assert torch.equal(qkv(x), torch.full((1, 6), 5.0))

    torch.manual_seed(tp.rank)
    row = RowParallelLinear.from_linear(nn.Linear(8, 3, bias=False), config=W8A8)
    row.load_weight("weight", torch.ones(3, 8, dtype=torch.int8))
    assert_lacks(row, x, "'weight_scale'")

    embedding, ids = VocabParallelEmbedding(5, 4), torch.tensor([4, 0])
    head = ParallelLMHead(5, 4).tie_weights(embedding)
    assert_lacks(embedding, ids, "'weight'")
    assert_lacks(head, x, "'weight'")
    head.load_weight("weight", table := randn(5, 4, seed=0))
    assert_close(head(embedding(ids)), table[ids] @ table.t())


@pytest.mark.on(shm(2))
def test_mistakes_are_named(tp):
    torch.manual_seed(0)

    def load(*calls, config=None):
        layer = MergedColumnParallelLinear(4, [6, 6], config=config)
        for call in calls:
            layer.load_weight(*call)

    weight, scale, linear = ("weight", torch.ones(6, 4), 0), ("weight_scale", torch.ones(6), 0), nn.Linear(4, 6)
    embedding = VocabParallelEmbedding(5, 4)
    embedding.load_weight("weight", torch.ones(5, 4))
    mistakes = {
        r"'weight' of 0: it is \[3, 4\], but the whole.* \[6, 4\]": lambda: load(("weight", torch.ones(3, 4), 0)),
        "shard_id must be one of 0, 1": lambda: load(("weight", torch.ones(6, 4), "up")),
        "together have 12 rows": lambda: load(weight[:2]),
        "holds only weight": lambda: load(scale),
        "it is torch.int8": lambda: load(("weight", torch.ones(6, 4).char(), 0)),
        "it is torch.float8": lambda: load(("weight", weight[1].to(torch.float8_e4m3fn), 0), config=W8A8),
        "computed from a floating-point weight": lambda: load(weight, scale, config=W8A8),
        "scales were loaded for a quantised weight": lambda: load(scale, weight, config=W8A8),
        "build it with from_sizes": lambda: RowParallelLinear(torch.ones(6, 2)).load_weight(*weight[:2]),
        "needs a real device": lambda: RowParallelLinear.from_sizes(4, 6, device="meta"),
        "in_features is 4.0": lambda: RowParallelLinear.from_sizes(4.0, 6),
        "must add up to 6": lambda: ColumnParallelLinear.from_linear(linear, output_sizes=[2, 2]),
        "excludes": lambda: ColumnParallelLinear.from_linear(linear, output_sizes=[3, 3], gather_output=True),
        "multiple of total_num_kv_heads": lambda: QKVParallelLinear(4, 2, 6, 4),
        "1 query heads cannot be split over 2": lambda: QKVParallelLinear(4, 2, 1),
        "vocabulary of 1 cannot": lambda: ParallelLMHead(1, 4),
        r"the head is \[6, 4\]": lambda: ParallelLMHead(6, 4).tie_weights(embedding),
        r"ids is \[3\]": lambda: embedding(torch.arange(3), build_context(4, config=Config(fc1="on"))),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


@pytest.mark.on(shm(2))
def test_a_bad_id_on_one_rank_fails_on_both(tp):
    embedding = VocabParallelEmbedding(5, 4, torch.distributed.new_group())
    embedding.load_weight("weight", torch.ones(5, 4))
    embedding(torch.tensor([0]))
    with pytest.raises(IndexError if tp.rank else RuntimeError, match="out of range" if tp.rank else "rank 1"):
        embedding(torch.tensor([5 * tp.rank]))


@pytest.mark.on(shm(2))
def test_deleting_a_layer_frees_it_without_the_collector(tp):
    torch.manual_seed(0)

    def build():
        embedding, row = VocabParallelEmbedding(5, 4), RowParallelLinear.from_sizes(4, 3, config=W8A8)
        row.load_weight("weight", torch.ones(3, 4))
        row.load_state_dict(row.state_dict())
        row(torch.ones(1, 2))
        moe, copied = ParallelMoE.from_sizes(nn.Identity(), 2, 4, 6), ColumnParallelLinear.from_linear(nn.Linear(2, 4))
        return [embedding, ParallelLMHead(5, 4).tie_weights(embedding), row, QKVParallelLinear(4, 2, 2), moe, copied]

    build()  # torch imports modules on first use, and their frames may hold the caller's
    gc.disable()
    try:
        references = [weakref.ref(each) for layer in build() for each in (layer, *layer.parameters())]
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


@pytest.mark.on(subgroups("shm")[:1])
def test_the_ops_as_functions(tp):
    group, w, bias = tp.group, randn(6, 4, seed=9), randn(4, seed=8)
    for shape in [(), (5,), (3, 0), (3, 1, 3)]:
        xs = [randn(6, *shape, seed=rank).movedim(0, -1) for rank in range(tp.size)]
        x, total = xs[tp.rank], sum(xs)
        product = total @ w + bias
        assert_close(ops.all_reduce(x, group), total)
        assert_close(ops.mm_all_reduce(x, w, group, bias=bias), product)
        mine = ops.reduce_scatter(x, group, align=2)
        assert_close(mine, share_of(total.reshape(-1, 6), tp.rank, 2, align=2))
        assert_close(ops.mm_reduce_scatter(x, w, group, bias=bias), share_of(product.reshape(-1, 4), tp.rank, 2))
        assert_close(ops.all_gather(mine, group, tokens=x.shape[:-1]), total)
        assert_close(ops.all_gather_mm(mine, w, group, tokens=shape, bias=bias), product)
    assert ops.all_reduce(torch.tensor(1.5), group).tolist() == 3
    scale, ones = randn(2, 3, seed=0), torch.ones(2, 3, 6, dtype=torch.int8)
    got = ops.mm_all_reduce(ones, ones[0].t(), group, x_scale=scale, w_scale=torch.ones(3), out_dtype=torch.float32)
    assert_close(got, 12 * scale[..., None].expand(2, 3, 3))


@pytest.mark.on(subgroups("shm")[:1])
def test_the_in_place_and_norm_ops_as_functions(tp):
    def expected(total, residual, weight):
        summed = total.double() + residual
        return nn.functional.rms_norm(summed, weight.shape, weight.double(), eps=0.1).float(), summed.float()

    group, w, bias, weight = tp.group, randn(6, 4, seed=9), randn(4, seed=8), randn(6, seed=7)
    for shape in [(), (5,), (3, 0), (3, 1, 3)]:
        xs = [randn(6, *shape, seed=rank).movedim(0, -1) for rank in range(tp.size)]
        x, total, residual = xs[tp.rank], sum(xs), randn(*shape, 6, seed=6)
        assert_close(ops.add_rms_norm(x, residual, weight, eps=0.1), expected(x, residual, weight))
        assert_close(ops.all_reduce_norm(x, residual, weight, group, eps=0.1), expected(total, residual, weight))
        narrow = residual[..., :4], weight[:4]
        got = ops.mm_all_reduce_norm(x, w, *narrow, group, eps=0.1, bias=bias)
        assert_close(got, expected(total @ w + bias, *narrow))
        assert ops.all_reduce_(x, group) is x
        assert_close(x, total)
    assert ops.all_reduce_(torch.tensor(1.5), group).tolist() == 3
    with pytest.raises(ValueError, match="residual"):
        ops.all_reduce_norm(torch.ones(2, 3, 6), torch.ones(3, 2, 6), weight, group, eps=0.1)


class ToExpertOne(nn.Module):
    def forward(self, x):
        return x.new_ones(len(x), 1), torch.ones(len(x), 1, dtype=torch.long)


@pytest.mark.slow
@pytest.mark.on(shm(2))
def test_loaded_layers_and_the_functions_compile_whole(tp):
    embedding, table = VocabParallelEmbedding(5, 4), randn(5, 4, seed=0)
    head = ParallelLMHead(5, 4).tie_weights(embedding)
    embedding.load_weight("weight", table)
    moe = ParallelMoE(ToExpertOne(), randn(1, 6, 4, seed=1), randn(1, 4, 3, seed=2), first_expert=tp.rank)

    def forward(ids):
        return ops.all_gather(ops.reduce_scatter(head(moe(embedding(ids)))), tokens=ids.shape)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in (torch.tensor([[0, 4, 2]] * 2), torch.tensor([[1, 3, 3, 0, 4]] * 3)):
        assert_close(compiled(ids), forward(ids))

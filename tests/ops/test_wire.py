"""wire="int8": partial results travel quantised. Each test runs on all ranks of each group."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import flashcomm
from quantized_models import DYNAMIC, STATIC, write_modelslim
from ranks import c10d, on_hosts, shm, ucx
from reference import DTYPES, randn, share_of
from test_quantization import SMOLLM
from tiny_models import tiny, token_ids

LINKS = c10d(2, 3) + ucx(2, 3) + on_hosts("011", "01021")
# 8 bits leave an error of about 0.55% of a block's RMS, at each of one or two steps, and bfloat16 its own.
LIMIT = 0.012


def errors_of(got, expected):
    """For each row, relative to its size."""
    return (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300)


def partials(tp, rows, cols, dtype):
    """Rows of very different sizes, with an outlier in each, as activations have."""
    sizes = 10 ** torch.linspace(-2, 1, rows)[:, None]
    xs = [randn(rows, cols, seed=rank) * sizes for rank in range(tp.size)]
    for x in xs:
        x[:, cols // 3] = 40 * sizes[:, 0]
    return [x.to(dtype) for x in xs]


def assert_same_bits_on_all_ranks(tp, got):
    assert len(set(tp.gather(got.contiguous().view(torch.uint8).numpy().tobytes()))) == 1


def check_sums(tp, rows, cols, dtype):
    xs = partials(tp, rows, cols, dtype)
    expected, x = sum(x.double() for x in xs), xs[tp.rank]
    got = tp.op("all_reduce", x, wire="int8")
    assert got.dtype == dtype
    assert errors_of(got, expected).max() < LIMIT
    assert_same_bits_on_all_ranks(tp, got)
    in_place = tp.move(x.clone())
    torch.ops.flashcomm.all_reduce_(in_place, tp.name, wire="int8")
    assert torch.equal(in_place.cpu(), got)
    share = tp.op("reduce_scatter", x, align=4, wire="int8")
    assert errors_of(share, share_of(expected, tp.rank, tp.size, 4)).max() < LIMIT
    return got


@pytest.mark.on(LINKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_are_close_and_alike_on_all_ranks(tp, dtype):
    for rows, cols in [(1, 576), (37, 259), (301, 1000)]:
        got = check_sums(tp, rows, cols, dtype)
        assert not torch.equal(got, tp.op("all_reduce", partials(tp, rows, cols, dtype)[tp.rank]))


@pytest.mark.on(ucx(3))
def test_any_row_length(tp):
    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 9), st.integers(1, 300))
    def check(rows, cols):
        check_sums(tp, rows, cols, torch.float32)

    check()


def check_matmul_ops(tp, dtype, fusion):
    xs = [randn(203, 40 + rank, seed=rank, dtype=dtype) for rank in range(tp.size)]
    ws = [(randn(331, 40 + rank, seed=9 + rank) / 8).to(dtype).t() for rank in range(tp.size)]
    bias, residual, weight = (randn(*shape, seed=7, dtype=dtype) for shape in [(331,), (203, 331), (331,)])
    expected = sum(x.double() @ w.double() for x, w in zip(xs, ws, strict=True)) + bias.double()
    x, w = xs[tp.rank], ws[tp.rank]
    keywords = {"bias": bias, "fusion": fusion, "wire": "int8", "shard_sizes": [len(w) for w in ws]}

    got = tp.op("mm_all_reduce", x, w, **keywords)
    assert 0.002 < errors_of(got, expected).max() < LIMIT
    assert_same_bits_on_all_ranks(tp, got)
    share = tp.op("mm_reduce_scatter", x, w, **keywords)
    assert errors_of(share, share_of(expected, tp.rank, tp.size)).max() < LIMIT
    moved = [tp.move(tensor) for tensor in (x, w, residual, weight)]
    _, summed = tp.call("mm_all_reduce_norm", moved, keywords | {"eps": 1e-6, "bias": tp.move(bias)})
    assert torch.equal(summed.cpu(), residual + got)


@pytest.mark.on(LINKS)
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_matmul_ops(tp, fusion):
    check_matmul_ops(tp, torch.float32, fusion)


def check_special_values(tp, rows):
    xs = [randn(rows, 200, seed=rank) for rank in range(tp.size)]
    for x in xs:
        x[0] = x[1, 64:128] = 0
        x[2] *= 1e37 / tp.size
        x[3] *= 1e-30
    xs[0][4, 3], xs[1][4, 5], xs[-1][4, 199] = math.inf, math.nan, -math.inf
    xs[0][5, 70], xs[1][5, 70], xs[1][0, 130] = math.inf, -math.inf, math.inf
    expected, got = sum(x.double() for x in xs), tp.op("all_reduce", xs[tp.rank], wire="int8")
    for kind in (torch.isnan, torch.isposinf, torch.isneginf, lambda x: x == 0):
        assert torch.equal(kind(got)[:2], kind(expected)[:2])
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got), kind(expected))
    assert errors_of(got.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)).max() < LIMIT


@pytest.mark.on(LINKS)
@pytest.mark.parametrize("rows", [6, 120], ids=["one step", "two steps"])
def test_zeros_nan_and_infinity_come_through(tp, rows):
    check_special_values(tp, rows)


@pytest.mark.on(shm(2) + ucx(1, 2))
def test_the_wire_stays_exact_where_it_cannot_gain_and_explain_says_so(tp):
    for cols, reason in [(576, None), (17, "too short")]:
        reason = "share memory" if tp.backend == "shm" else "nothing crosses" if tp.size == 1 else reason
        x = randn(5, cols, seed=tp.rank)
        is_exact = torch.equal(tp.op("all_reduce", x, wire="int8"), tp.op("all_reduce", x))
        route = flashcomm.explain("all_reduce", x, group=tp.group, wire=" Int8 ").routes["all_reduce"]
        assert (is_exact, route.wire) == ((True, "exact") if reason else (False, "int8"))
        assert (reason or "int8 on the wire") in str(route)


@pytest.mark.on(ucx(2))
def test_an_unknown_wire_is_refused(tp):
    with pytest.raises(ValueError, match="wire is 'int4', but must be one of exact, int8"):
        tp.op("all_reduce", torch.ones(2, 2), wire="int4")
    assert tp.op("all_reduce", torch.ones(1, 1)).item() == 2


@pytest.mark.on(ucx(3))
@pytest.mark.parametrize("fc1", ["on", "off"])
def test_a_layer_takes_the_wire_from_its_config(tp, fc1):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(3 * 32, 200).requires_grad_(False), randn(11, 3 * 32, seed=1)
    config = flashcomm.Config(fc1=fc1, wire="INT8")
    layer = flashcomm.RowParallelLinear.from_linear(linear, tp.group, config=config)
    ctx = flashcomm.build_context(11, tp.group, config=config)
    got = flashcomm.gather_sequence(layer(x[:, 32 * tp.rank :][:, :32], ctx), ctx)
    assert 0.002 < errors_of(got, linear(x).double()).max() < LIMIT
    assert [route.wire for route in flashcomm.explain(layer, ctx).routes.values()] == ["int8"]


@pytest.mark.on(ucx(3))
@pytest.mark.parametrize(
    ("static", "is_exact"), [("shared_expert.down", True), (r"\.experts.1.down", True), ("(gate|up)_proj", False)]
)
def test_a_sum_with_a_static_w8a8_part_stays_exact(tp, static, is_exact, tmp_path):
    """Each rank's part holds a large term from the input offset, which only the sum cancels."""
    family, rules = "qwen3_5_moe_text", {f"{static}|attn": STATIC, "_proj": DYNAMIC}
    folder, ids = write_modelslim(tmp_path / str(tp.rank), tiny(family), rules), token_ids(2, 9)
    configs = (flashcomm.Config(fc1="on", ep_size=tp.size, wire=wire) for wire in ("exact", "int8"))
    exact, asked = (flashcomm.from_pretrained(folder, tp.group, config)(ids).logits for config in configs)
    assert torch.equal(asked, exact) == is_exact


@pytest.fixture(scope="module")
def text_and_log_probabilities(tmp_path_factory):
    """A file with 512 tokens, and what transformers' own unsharded SmolLM2 predicts after each."""
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt")["input_ids"][:, :512]
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)(ids).logits
    torch.save((ids, logits[0].log_softmax(-1)), path := tmp_path_factory.mktemp("smollm") / "expected.pt")
    return path


@pytest.mark.slow
@pytest.mark.on(ucx(2, 4))
def test_smollm2s_kl_divergence(tp, text_and_log_probabilities):
    ids, expected = torch.load(text_and_log_probabilities)
    model = flashcomm.from_pretrained(SMOLLM, tp.group, flashcomm.Config(wire="int8"), dtype=torch.float32)
    got = model(ids).logits[0].log_softmax(-1)
    kl = torch.nn.functional.kl_div(got, expected, reduction="batchmean", log_target=True).item()
    print(f"KL on {tp.size} ranks: {kl:.5f}")
    assert 1e-5 < kl <= 1e-3

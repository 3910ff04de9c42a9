"""wire="int8": partial results travel quantised. Each test runs on all ranks of each group."""

from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import flashcomm
from generation_cases import SMOLLM
from quantized_models import DYNAMIC, STATIC, write_modelslim
from ranks import c10d, on_hosts, shm, ucx
from reference import DTYPES, randn
from tiny_models import tiny, token_ids
from wire_contract import LIMIT, check_matmul_ops, check_special_values, check_sums, errors_of, partials

LINKS = c10d(2, 3) + ucx(2, 3) + on_hosts("011", "01021")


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


@pytest.mark.on(LINKS)
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_matmul_ops(tp, fusion):
    check_matmul_ops(tp, torch.float32, fusion)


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

"""Which route each call takes on this chip, every fallback included, and that its result is right."""

import logging
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

import flashcomm
from cann import take_calls
from captured_ops import capture
from contract import reducing_operands
from npu_ranks import CHIP, ENTRIES, fused_among, npu, npu_subgroups
from ranks import GroupSpec, World
from reference import Product, randn, share_of

SHARDED_OPS = ["mm_reduce_scatter", "all_gather_mm"]
PREFERRED = "ai_cpu" if CHIP == "A5" else "aiv"


def run(tp, op, tokens=5, k=256, n=16, dtype=torch.float16, prepare=lambda w: w, **keywords):
    """Checks one call's result. Returns the mode that it was fused with, or else the reason why it was not."""
    keywords = {"fusion": "on", **keywords}
    if op == "all_gather_mm":
        whole, w = randn(tokens, k, seed=0, dtype=dtype), (randn(n, k, seed=tp.rank) / 8).to(dtype).t()
        bias = randn(n, seed=1, dtype=dtype)
        x, expected, keywords["num_tokens"] = (
            share_of(whole, tp.rank, tp.size),
            Product([whole], [w], bias),
            tokens,
        )
    else:
        x, w, bias, expected = reducing_operands(tp, tokens, keywords.get("shard_sizes", [k] * tp.size), n, dtype)
    out, route, _ = tp.traced_call(op, [x.npu(), prepare(tp.move(w))], {"bias": bias.npu(), **keywords})
    expected.check(out.cpu(), lambda whole: share_of(whole, tp.rank, tp.size) if "scatter" in op else whole)
    return (route.comm_mode or "none") if route.fused else route.reason


def in_new_world(size, function, *args, **options):
    with World(size, "hccl", **options) as world:
        return world.run(function, npu(size)[0], *args)[0]


@pytest.mark.each_chip
@pytest.mark.on(npu(2, 8))
@pytest.mark.parametrize("op", SHARDED_OPS)
def test_modes_of_reduce_scatter_and_all_gather(tp, op):
    assert run(tp, op) == PREFERRED
    for mode in ("ai_cpu", "none"):
        assert run(tp, op, comm_mode=mode, dtype=torch.bfloat16) == mode
    assert run(tp, op, comm_mode="aiv").startswith("an A5 has no aiv" if CHIP == "A5" else "aiv")
    assert run(tp, op, comm_mode="ccu").startswith("ccu" if CHIP == "A5" else "ccu needs an A5")
    with pytest.raises(ValueError, match="comm_mode is 'aicpu'"):
        run(tp, op, comm_mode="aicpu")


@pytest.mark.each_chip
@pytest.mark.on(npu(4))
def test_modes_of_all_reduce(tp):
    if CHIP == "A3":
        assert "no fused all-reduce" in run(tp, "mm_all_reduce")
        return
    assert run(tp, "mm_all_reduce", k=7) == "none"
    if CHIP == "A2":
        assert run(tp, "mm_all_reduce", comm_mode="ai_cpu") == "none"
        assert "on the AI CPU only" in run(tp, "mm_all_reduce", comm_mode="aiv")
        return
    assert "keeps the comm_mode" in run(tp, "mm_all_reduce", comm_mode="ccu")
    other = type(tp)("ascend", 4, (0, 1, 2, 3), "npu")
    assert run(other, "mm_all_reduce", comm_mode="ccu") == "ccu"


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("op", SHARDED_OPS)
def test_fallbacks(tp, op):
    assert "K must be from 256" in run(tp, op, k=128)
    assert "K must be from 256" in run(tp, op, k=65535, n=2, tokens=2)
    assert run(tp, op, k=65534, n=2, tokens=2) == PREFERRED
    assert "take float16" in run(tp, op, dtype=torch.float32)
    assert "exact transpose" in run(tp, op, prepare=lambda w: torch.cat([w, w], 1)[:, :16])
    assert run(tp, op, prepare=torch.Tensor.contiguous) == PREFERRED
    assert run(tp, op, tokens=0).startswith("ai_cpu" if CHIP == "A5" else "aiv takes no empty input")
    assert run(tp, op, tokens=0, comm_mode="ai_cpu") == "ai_cpu"
    assert run(tp, op, fusion="off") == "fusion is off"


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_uneven_shards_are_not_fused(tp):
    assert "shards differ" in run(tp, "mm_reduce_scatter", shard_sizes=[256, 100])
    assert run(tp, "mm_reduce_scatter", shard_sizes=[256, 256]) == PREFERRED


def product_on(tp, op, sizes, prepare=lambda w: w, **keywords):
    """Checks a call in which the ranks' shards have these sizes. Returns whether it was fused."""
    if op == "all_gather_mm":
        whole, w = randn(5, 256, seed=0).half(), (randn(sizes[tp.rank], 256, seed=tp.rank) / 8).half().t()
        x, expected, keywords["num_tokens"] = share_of(whole, tp.rank, tp.size), Product([whole], [w]), 5
    else:
        x, w, bias, expected = reducing_operands(tp, 5, sizes, 24, torch.float16)
        keywords["bias"] = bias.npu()
    tensors = [x.npu(), prepare(tp.move(w))]
    take_calls()
    out = GroupSpec.call(tp, op, tensors, {"fusion": "on", **keywords})
    expected.check(out.cpu(), lambda whole: share_of(whole, tp.rank, tp.size) if "scatter" in op else whole)
    return bool(fused_among(take_calls()))


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
@pytest.mark.parametrize("op", SHARDED_OPS)
def test_no_route_rests_on_one_ranks_shard_or_strides(tp, op):
    def strided_on_rank_1(w):
        return torch.cat([w, w], 1)[:, : w.shape[1]] if tp.rank else w

    cases = [[256, 256], [256, 100], [256, 256], [256, 512], [256, 0]]
    assert [product_on(tp, op, sizes) for sizes in cases] == [True, False, True, False, False]
    assert not product_on(tp, op, [256, 256], strided_on_rank_1)
    # With shard_sizes, the first call of a shape settles its route.
    for size, layouts, fused in [
        (264, [torch.clone, strided_on_rank_1], True),
        (272, [strided_on_rank_1, torch.clone], False),
    ]:
        assert [product_on(tp, op, [size] * 2, layout, shard_sizes=[size] * 2) for layout in layouts] == [fused] * 2


@pytest.mark.each_chip
@pytest.mark.on(npu_subgroups())
def test_subgroups_fuse_under_their_own_name(tp):
    assert run(tp, "mm_reduce_scatter").startswith(PREFERRED if tp.size == 2 else "the group size must be")


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_auto_is_conservative(tp):
    def auto(op, tokens):
        return run(tp, op, tokens, n=2, fusion="auto")

    for op, too_few in [("mm_reduce_scatter", 255), ("all_gather_mm", 2046)]:
        if CHIP == "A5":
            assert auto(op, too_few + 1).startswith("auto leaves the AI CPU alone")
        else:
            assert auto(op, too_few).startswith("auto fuses")
            assert auto(op, too_few + 1) == "aiv"
    for tokens in (1, 1001):
        assert auto("mm_all_reduce", tokens).startswith(
            "an A3 has no" if CHIP == "A3" else "auto never fuses all-reduce"
        )


@pytest.mark.on(npu(2))
def test_explain_tells_when_aiv_copies_the_weight(tp):
    def copies(w):
        route = flashcomm.explain("mm_reduce_scatter", w.new_ones(4, len(w)), w, fusion="on").routes[
            "mm_reduce_scatter"
        ]
        return "copies w at each call" in route.reason

    stored = torch.ones(512, 384).half().npu()
    assert [copies(w) for w in (stored, stored.t(), stored.t().contiguous())] == [True, True, False]


@pytest.mark.on(npu(2))
def test_a_groups_own_buffer_size_counts(tp):
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 100}
    group = dist.new_group(pg_options=options)
    x, w = torch.ones(300, 256).half().npu(), torch.ones(256, 8).half().npu()
    assert torch.ops.flashcomm.mm_reduce_scatter(x, w, group.group_name, 2).cpu().unique().tolist() == [512]
    assert (
        "200 MB or more" in flashcomm.explain("mm_reduce_scatter", x, w, group=group).routes["mm_reduce_scatter"].reason
    )


@pytest.mark.each_chip
@pytest.mark.on(npu(2))
def test_padding_takes_one_copy_at_most(tp):
    w = torch.ones(16, 256).half().npu().t()
    flashcomm.warmup()  # so that no comparison of calls falls due
    for tokens, copies in [(32, 0), (33, 1)]:
        x = torch.ones(tokens, 256).half().npu()
        _, _, calls = tp.traced_call("mm_reduce_scatter", [x, w], {"fusion": "on", "align": 16})
        assert sum("copy" in call["entry"].lower() or "cpy" in call["entry"] for call in calls) == copies, calls


def nz_weights(tp):
    import torch_npu

    torch.npu.config.allow_internal_format = True

    def as_nz(w):
        return torch_npu.npu_format_cast(w.contiguous(), 29)

    on_rank_1, sizes = as_nz if tp.rank else torch.clone, [256, 256]
    assert not product_on(tp, "mm_reduce_scatter", sizes, on_rank_1)
    for layout in (torch.clone, on_rank_1):  # ai_cpu takes no NZ weight, so rank 1 then copies its own
        assert product_on(tp, "mm_reduce_scatter", sizes, layout, shard_sizes=sizes, comm_mode="ai_cpu")
    return [run(tp, op, prepare=as_nz) for op in ENTRIES]


@pytest.mark.each_chip
def test_nz_weights():
    *sharded, all_reduce = in_new_world(2, nz_weights)
    assert all(outcome.startswith("an NZ weight needs aiv" if CHIP == "A5" else "aiv") for outcome in sharded)
    assert all_reduce.startswith("an A3 has no" if CHIP == "A3" else "all-reduce takes no NZ weight")


def on_and_auto(tp):
    return [run(tp, "mm_reduce_scatter", 300, n=2, fusion=fusion, comm_mode="ai_cpu") for fusion in ("on", "auto")]


@pytest.mark.slow
@pytest.mark.each_chip
def test_sixteen_ranks():
    on, auto = in_new_world(16, on_and_auto)
    assert on.startswith("an A2 fuses on 2, 4 or 8" if CHIP == "A2" else "ai_cpu")
    assert auto.startswith("an A2 fuses on 2, 4 or 8" if CHIP == "A2" else "auto never fuses above 8")


class OnRank1:
    def __init__(self, name, value):
        self.name, self.value = name, value

    def __call__(self, rank):
        if rank == 1:
            os.environ[self.name] = self.value


@pytest.mark.slow
@pytest.mark.each_chip
@pytest.mark.parametrize(
    ("setting", "outcome"),
    [
        (("STAND_IN_CANN", "8.5.0"), "ai_cpu" if CHIP == "A5" else "aiv lacks a fix"),
        (("HCCL_BUFFSIZE", "100"), "ai_cpu" if CHIP == "A5" else "aiv needs an HCCL buffer"),
        (("STAND_IN_MESH", "1"), "an A2 fuses only in one host" if CHIP == "A2" else PREFERRED),
        (("HCCL_OP_EXPANSION_MODE", "CCU_SCHED"), PREFERRED),
        (("STAND_IN_SOC", "Ascend910A"), "the chips are not all"),
    ],
    ids=str,
)
def test_all_ranks_follow_the_one_with_the_least(setting, outcome):
    assert in_new_world(2, run, "mm_reduce_scatter", before_init=OnRank1(*setting)).startswith(outcome)


def set_on_all_ranks(tp, name, value, keywords):
    os.environ[name] = value  # before the group's set-up
    return run(tp, "mm_reduce_scatter", **keywords)


@pytest.mark.slow
def test_aiv_on_an_older_toolkit_if_it_is_asked_for():
    assert in_new_world(2, set_on_all_ranks, "STAND_IN_CANN", "8.5.0", {"comm_mode": "aiv"}) == "aiv"


@pytest.mark.slow
@pytest.mark.each_chip
def test_an_a5_follows_hccls_expansion_mode():
    auto = {"tokens": 300, "fusion": "auto"}
    outcome = in_new_world(2, set_on_all_ranks, "HCCL_OP_EXPANSION_MODE", "CCU_SCHED", auto)
    assert outcome == ("ccu" if CHIP == "A5" else "aiv")


@pytest.mark.slow
def test_an_old_toolkit(monkeypatch):
    monkeypatch.setenv("STAND_IN_CANN", "8.0.RC1")  # torch_npu reads it at import, so these ranks are not forked
    outcome = in_new_world(2, run, "mm_reduce_scatter", context=multiprocessing.get_context("spawn"))
    assert outcome.startswith("fused ops need CANN 8.0.RC2")


def overlapping_groups(tp):
    first, second = (type(tp)("ascend", 4, members, "npu") for members in [(0, 1), (0, 2)])
    groups = first.group, second.group
    return [
        run(subgroup, "mm_reduce_scatter", comm_mode="ai_cpu")
        for subgroup, group in zip((first, second), groups, strict=True)
        if group != dist.GroupMember.NON_GROUP_MEMBER
    ]


@pytest.mark.slow
@pytest.mark.each_chip
def test_an_a2_fuses_on_the_ai_cpu_for_one_group_only():
    first, second = in_new_world(4, overlapping_groups)
    assert first == "ai_cpu"
    assert second.startswith("on an A2 all ai_cpu ops" if CHIP == "A2" else "ai_cpu")


def warnings_of_repeated_fallbacks(tp):
    handler, messages = logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("flashcomm").addHandler(handler)
    for keywords in [{"k": 128}, {"k": 64}, {"fusion": "off"}, {"fusion": "auto"}, {}]:
        run(tp, "mm_reduce_scatter", **keywords)
    return messages


def test_a_fallback_is_logged_once():
    (message,) = in_new_world(2, warnings_of_repeated_fallbacks)
    assert message.startswith("mm_reduce_scatter runs as a matmul and a collective: K must be from 256")


@pytest.mark.each_chip
def test_graph_capture_needs_a_warmup_and_nothing_else():
    assert in_new_world(2, capture) == [[1025.0]] * 3

import pytest
import torch

from flashcomm import Config, build_context, gather_sequence, pad_sequence, shard_sequence
from ranks import c10d, shm
from reference import randn, share_of


def test_config_reads_text_as_people_type_it(monkeypatch):
    for name, text in {
        "FC1": " ON\r",
        "FUSION": "0",
        "COMM_MODE": "AI_CPU",
        "ALIGN": " 16 ",
        "QUANTIZATION": "",
    }.items():
        monkeypatch.setenv(f"FLASHCOMM_{name}", text)
    assert Config.from_env() == Config(fc1="on", fusion="off", comm_mode="ai_cpu", align=16)
    assert Config(fc1=True, fusion=False) == Config(fc1="on", fusion="off")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("fc1", "maybe"),
        ("fusion", None),
        ("comm_mode", "x"),
        ("align", 0),
        ("align", 1.5),
        ("fc1_min_tokens", -1),
        ("quantization", "fp4"),
    ],
)
def test_config_names_a_wrong_value(monkeypatch, field, value):
    with pytest.raises(ValueError, match=f"^{field} is {value!r}, but must be"):
        Config(**{field: value})
    monkeypatch.setenv(f"FLASHCOMM_{field.upper()}", str(value))
    with pytest.raises(ValueError, match=f"^FLASHCOMM_{field.upper()} is '{value}'"):
        Config.from_env()


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        build_context(4)


@pytest.mark.on(shm(3))
def test_fields(place):
    ctx = build_context((2, 19), config=Config(fc1="on", align=4))
    assert (ctx.enabled, ctx.group_name, ctx.rank, ctx.size, ctx.align) == (True, place.name, place.rank, 3, 4)
    assert (ctx.shape, ctx.num_tokens, ctx.padded_tokens, ctx.local_tokens, ctx.pad_size) == ((2, 19), 38, 48, 16, 10)
    off = build_context(38, config=Config(fc1="off"))
    assert (off.enabled, off.padded_tokens, off.local_tokens, off.pad_size) == (False, 38, 38, 0)
    with pytest.raises(AttributeError):
        ctx.enabled = False
    for tokens in (-1, (2, -1), (), 2.5, "7", True, torch.ones(2)):
        with pytest.raises((TypeError, ValueError), match="tokens"):
            build_context(tokens)


@pytest.mark.on(shm(2))
def test_when_fc1_is_enabled_on_the_cpu(place):
    assert [build_context(tokens).enabled for tokens in (255, 256)] == [False, True]
    assert "decode" in build_context(9999, is_prefill=False).reason
    assert not any(build_context(9999, **{size: 2}).enabled for size in ("dp_size", "cp_size"))
    assert [build_context(tokens, config=Config(fc1_min_tokens=8)).enabled for tokens in (7, 8)] == [False, True]
    assert not build_context(9999, is_prefill=False, config=Config(fc1_min_tokens=8)).enabled
    assert build_context(0, is_prefill=False, config=Config(fc1="on")).enabled


@pytest.mark.on(shm(1, 4) + c10d(3))
def test_pad_shard_and_gather(place):
    for shape, align in [((0,), 1), ((1,), 1), ((2, 3), 1), ((16,), 16), ((3, 7), 2), ((2, 0), 1)]:
        ctx = build_context(shape, place.group, config=Config(fc1="on", align=align))
        whole = randn(*shape, 5, seed=0)
        rows = whole.flatten(0, -2)
        shares = [share_of(rows, rank, place.size, align) for rank in range(place.size)]
        for x in (whole, rows):
            assert torch.equal(pad_sequence(x, ctx), torch.cat(shares))
            assert torch.equal(shard_sequence(x, ctx), shares[place.rank])
        assert torch.equal(gather_sequence(shares[place.rank], ctx), whole)


@pytest.mark.on(shm(2))
def test_helpers_follow_the_context_and_never_the_row_count(place):
    x, off = torch.ones(3, 2), build_context(6, config=Config(fc1="off"))
    assert all(helper(x, off) is x for helper in (pad_sequence, shard_sequence, gather_sequence))
    on = build_context(8, config=Config(fc1="on"))
    with pytest.raises(ValueError, match=r"x is \[3, 2\].*shape \[8\]"):
        shard_sequence(x, on)
    with pytest.raises(ValueError, match="each rank holds 4 rows"):
        gather_sequence(x, on)

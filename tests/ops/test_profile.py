"""The tuned profile: its file, and that `auto` follows rank 0's."""

import json
import logging
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flashcomm
from flashcomm import Config, build_context, profile
from flashcomm._native import device_name
from flashcomm.bench.timing import Timing
from flashcomm.bench.tune import best_threshold, clear_ratio
from flashcomm.profile import Profile, TunedRoute
from ranks import c10d, shm, ucx
from tiny_models import tiny

VERSION_1 = Path(__file__).parents[1] / "support/data/profile-v1.json"  # as released: never edit it


def for_this_machine(**changes):
    return json.dumps(json.loads(VERSION_1.read_text()) | {"hardware": device_name("cpu")} | changes, indent=1)


def test_a_version_1_file_opens_whole(tmp_path):
    routes = [
        TunedRoute("mm_all_reduce", "float32", 576, 576, 1, False, "auto", 0),
        TunedRoute("mm_all_reduce", "float32", 576, 576, 512, True, "aiv", 4),
    ]
    expected = Profile("AMD EPYC (x86_64, cpu family 25, model 17)", "shm", 2, 32, routes)
    assert profile.read(VERSION_1) == expected
    profile.write(expected, tmp_path / "new/copy.json")
    assert profile.read(tmp_path / "new/copy.json") == expected
    assert os.listdir(tmp_path / "new") == ["copy.json"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "profile.json").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        profile.write(profile.read(VERSION_1), path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["profile.json"])


def set_up_under(**variables):
    """Whether a new group then follows a profile, and this rank's warnings."""
    group = dist.new_group()
    with mock.patch.dict(os.environ, variables), mock.patch.object(logging.getLogger("flashcomm"), "warning") as warn:
        flashcomm.warmup(group)
    reason = build_context(32, group).reason
    dist.destroy_process_group(group)
    return "the tuned profile" in reason, [call.args[1] for call in warn.call_args_list]


@pytest.mark.on(shm(2))
def test_a_file_as_people_save_it(tp, tmp_path):
    text = for_this_machine().replace("\n", "\r\n").replace('"shm"', '" SHM"').replace("float32", "Float32")
    path = tmp_path / f"my profile {tp.rank}.json"
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        path.write_bytes(f"\ufeff{text}".encode(encoding))
        assert set_up_under(FLASHCOMM_PROFILE=f' "{path}" ') == (True, [])
        assert profile.read(path).routes == profile.read(VERSION_1).routes


@pytest.mark.on(shm(2))
def test_an_unusable_profile_is_named_and_ignored(tp, tmp_path):
    path = tmp_path / f"profile-{tp.rank}.json"
    for text, cause in [
        (None, "No such file"),
        (for_this_machine()[:-30], "it is damaged"),
        ('{"format": "\xe9', "it stops being JSON at byte"),
        ("[]", "'format' is missing"),
        ("[" * 100_000, "it is damaged"),
        ('{"format": ' + "[" * 100_000 + "]" * 100_000 + "}", "'format' is array, not a number"),
        ('{"format": 1e999}', "it is damaged"),
        (" " * (2 << 20), "larger than 1 MiB"),
        (for_this_machine(format=2), "its format is 2"),
        (for_this_machine(fc1_min_tokens="many"), "'fc1_min_tokens' is 'many'"),
        (for_this_machine(fc1_min_tokens=1.5), "'fc1_min_tokens' is '1.5'"),
        (for_this_machine(routes=[{"op": "mm"}]), "'op' is 'mm'"),
        (for_this_machine(hardware="Ascend910B3"), "made for 2 ranks of Ascend910B3"),
        (for_this_machine(backend="c10d"), "on c10d, not 2"),
        (for_this_machine(group_size=8), "made for 8 ranks"),
    ]:
        if text is not None:
            path.write_text(text, encoding="latin-1")
        is_followed, warnings = set_up_under(FLASHCOMM_PROFILE=str(path))
        assert not is_followed
        assert [str(path) in warning and cause in warning for warning in warnings] == [True] * (tp.rank == 0), warnings


@pytest.mark.on(shm(2))
def test_the_default_file_is_optional_and_can_be_switched_off(tp, tmp_path):
    with mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(tmp_path / str(tp.rank)), FLASHCOMM_PROFILE=""):
        for size in (3, 2):
            assert set_up_under() == (False, [])
            saved = Profile(device_name("cpu"), "shm", size, None, [])
            profile.write(saved, profile.default_path(*saved[:3]))
        assert set_up_under() == (True, [])
        assert set_up_under(FLASHCOMM_PROFILE=" OFF") == (False, [])


def group_following(text, tp, folder):
    """A new group whose rank 0 alone has this profile."""
    path = folder / f"rank-{tp.rank}.json"
    path.write_text(text if tp.rank == 0 else "damaged")
    with mock.patch.dict(os.environ, FLASHCOMM_PROFILE=str(path)):
        flashcomm.warmup(group := dist.new_group())
    return group


@pytest.mark.on(shm(2) + c10d(2))
def test_auto_follows_rank_0s_profile(tp, tmp_path):
    group = group_following(for_this_machine(backend=tp.backend), tp, tmp_path)

    def route(tokens, n=576, **options):
        x, w = torch.ones(tokens, 288), torch.ones(288, n)
        assert (torch.ops.flashcomm.mm_all_reduce(x, w, group.group_name, **options) == 576).all()
        return flashcomm.explain("mm_all_reduce", x, w, group, **options).routes["mm_all_reduce"]

    assert (route(2).fused, route(100).fused, route(2, fusion="on").fused) == (False, True, True)
    assert "tuned profile" in route(2).reason
    assert "tuned profile" not in route(2, n=8).reason
    assert [build_context(tokens, group).enabled for tokens in (31, 32)] == [False, True]
    assert not build_context(32, group, config=Config(fc1_min_tokens=33)).enabled
    if tp.backend == "c10d":
        with torch.profiler.profile() as trace:
            route(100)
        assert sum(event.name == "aten::mm" for event in trace.events()) == 4  # its chunks


@pytest.mark.on(shm(2))
def test_a_profile_that_never_wants_fc1_and_one_that_is_damaged(tp, tmp_path):
    assert not build_context(1 << 20, group_following(for_this_machine(fc1_min_tokens=None), tp, tmp_path)).enabled
    assert "the ranks share memory" in build_context(300, group_following("{", tp, tmp_path)).reason  # the default


def test_a_threshold_is_where_it_gains_most():
    assert best_threshold({8: 1.2, 32: 1, 128: 0.9, 512: 1}, 256) == 128
    assert best_threshold({8: 0.95, 512: 1.1}, None) is None
    assert best_threshold({8: 1, 512: 1.1}, 256) == 513  # nothing is known of longer prompts
    assert best_threshold({8: 1, 512: 1}, 256) == best_threshold({}, 256) == 256


def test_a_gain_within_the_noise_is_none():
    reference = Timing(1, 0.95, 1.05)
    assert clear_ratio(Timing(0.8, 0.7, 0.9), reference) == 0.8
    assert clear_ratio(Timing(0.8, 0.7, 0.96), reference) == 1
    assert clear_ratio(Timing(0.99, 0.99, 0.99), Timing(1, 1, 1)) == 1
    assert clear_ratio(Timing(1.2, 1.1, 1.3), reference) == 1.2


@pytest.mark.on(shm(2) + ucx(2))
def test_beyond_the_measured_range_the_defaults_apply(tp, tmp_path):
    entry = {"op": "mm_all_reduce", "dtype": "float32", "k": 576, "n": 576, "tokens": 8, "fused": False}
    routes = [entry | {"comm_mode": "auto", "chunks": 0}]
    text = for_this_machine(backend=tp.backend, routes=routes, fc1_min_tokens=4, overlap_min_tokens=12)
    group = group_following(text, tp, tmp_path)
    for tokens, is_tuned in [(16, True), (32768, False)]:
        x, w = torch.empty(tokens, 288), torch.empty(288, 576)
        route = flashcomm.explain("mm_all_reduce", x, w, group).routes["mm_all_reduce"]
        assert (route.fused, "tuned profile" in route.reason) == (not is_tuned, is_tuned)
        assert ("tuned profile" in build_context(tokens, group).reason) == is_tuned
    model = flashcomm.parallelize(tiny("llama"), group)
    assert [flashcomm.explain(model, (1, tokens)).overlap for tokens in (11, 12, 17)] == [False, True, False]


def test_tune_replaces_only_a_profile(tmp_path):
    for name, text in {"notes.json": "{}", "newer.json": for_this_machine(format=2)}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match=f"will not replace .*{name}"):
            profile.check_destination(tmp_path / name)
    with pytest.raises(ValueError, match="not a regular file"):
        profile.check_destination(tmp_path)
    with pytest.raises(ValueError, match="cannot write the profile"):
        profile.check_destination(tmp_path / "notes.json/profile.json")
    (tmp_path / "old.json").write_text(for_this_machine())
    profile.check_destination(tmp_path / "old.json")

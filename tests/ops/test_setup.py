"""A group's set-up, and what is left when it ends."""

import datetime
import gc
import os
import re
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashcomm
from flashcomm.cli import launch
from ranks import World, c10d, new_group, shm
from soak import our_files

ops = torch.ops.flashcomm


def warm_up_unless(absent):
    if dist.get_rank() in absent:
        return None
    with pytest.raises(RuntimeError) as error:
        flashcomm.warmup()
    return str(error.value), time.monotonic()


@pytest.mark.parametrize(("victim", "absent"), [(0, [0]), (2, [2]), (1, [3])], ids=["first", "other", "waiting"])
def test_a_peer_killed_in_set_up_is_named_within_a_second(victim, absent):
    with World(4) as world:
        world.run(dist.barrier)
        world.start(warm_up_unless, absent)
        time.sleep(0.3)
        world.processes[victim].kill()
        killed = time.monotonic()
        for message, raised in world.results(set(range(4)) - {victim, *absent}, timeout=30):
            assert f"rank {victim} died or left during the group's set-up" in message
            assert raised - killed < 1


@pytest.mark.on(shm(3))
def test_a_peer_that_comes_too_late_for_set_up(tp):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if tp.rank == 1:
        dist.barrier()
    with pytest.raises(RuntimeError, match="timed out after 2000 ms waiting for rank 1 to join the group's set-up"):
        flashcomm.warmup(group)
    if tp.rank != 1:
        dist.barrier()
    with pytest.raises(RuntimeError, match="group is broken"):
        flashcomm.warmup(group)
    assert ops.all_reduce(torch.ones(1, 1), new_group()).item() == 3


@pytest.mark.on(shm(3) + c10d(3))
@pytest.mark.parametrize(
    ("variable", "usual", "odd", "message"),
    [
        ("BACKEND", "shm", "c10d", "FLASHCOMM_BACKEND is 'shm' on rank 0 but 'c10d' on rank 2"),
        ("BACKEND", "mpi", "MPI", "FLASHCOMM_BACKEND is '(mpi|MPI)', but must be one of auto, shm, c10d"),
        ("CHECK", "", "1", "FLASHCOMM_CHECK is 'off' on rank 0 but 'on' on rank 2"),
        ("CHECK", "2", "2", "FLASHCOMM_CHECK is '2', but must be one of off, on"),
        ("FC1", "", "ON", "FLASHCOMM_FC1 is 'auto' on rank 0 but 'on' on rank 2"),
        ("ALIGN", "4", "8", "FLASHCOMM_ALIGN is '4' on rank 0 but '8' on rank 2"),
    ],
)
def test_wrong_settings_are_an_error_on_all_ranks_until_they_are_put_right(tp, variable, usual, odd, message):
    group = dist.new_group()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"FLASHCOMM_{variable}", odd if tp.rank == 2 else usual)
        with pytest.raises((RuntimeError, ValueError), match=message):
            flashcomm.warmup(group)
    assert ops.all_reduce(torch.ones(1, 1), group.group_name).item() == 3


@pytest.mark.on(shm(3))
def test_settings_that_are_only_typed_differently_agree(tp):
    typed = {
        "BACKEND": ["c10d", " C10D\r", '\ufeff"c10d"'],
        "CHECK": ["1", "ON ", "true"],
        "FC1": ["", "auto", "'AUTO'"],
        "FUSION": ["off", "0", "False"],
        "ALIGN": ["16", " 16", "016"],
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable, texts in typed.items():
            patch.setenv(f"FLASHCOMM_{variable}", texts[tp.rank])
        group = new_group()
    assert flashcomm.explain("all_reduce", torch.ones(1, 1), group=group).routes["all_reduce"].backend == "c10d"
    with pytest.raises(RuntimeError, match="ranks disagree"):
        ops.all_reduce(torch.ones(1, 1 + tp.rank), group)


@pytest.mark.on(shm(2))
def test_ranks_of_different_versions_are_told(tp):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flashcomm, "__version__", f"9.{tp.rank}")
        with pytest.raises(RuntimeError, match=r"flashcomm's version is '9.0' on rank 0 but '9.1' on rank 1"):
            new_group()


def reuse_the_default_name(folder):
    rank = dist.get_rank()
    layer, x = flashcomm.RowParallelLinear(torch.ones(1, 1)), torch.ones(1, 1)
    exported = torch.export.export(layer, (x,)).module()
    assert layer(x).item() == exported(x).item() == 3
    dist.destroy_process_group()
    if rank < 2:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
        for stale in (layer, exported):
            with pytest.raises(ValueError, match="group_size is 3, but the group has 2 ranks"):
                stale(x)
        assert ops.all_reduce(x, "0").item() == 2


def test_a_new_group_under_an_old_name(tmp_path):
    with World(3) as world:
        world.run(reuse_the_default_name, tmp_path)


def segments():
    found = []
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        if descriptor.exists() and str(descriptor.readlink()).startswith("/dev/shm/"):
            found.append(descriptor.stat())
    return found


@pytest.mark.on(shm(2))
def test_the_segment_is_private_and_has_no_name(tp):
    flashcomm.warmup()
    assert {(stat.S_IMODE(s.st_mode), s.st_uid, s.st_nlink) for s in segments()} == {(0o600, os.geteuid(), 0)}


def usage_after_groups(count):
    for _ in range(count):
        group = dist.new_group()
        assert ops.all_reduce(torch.ones(64, 64), group.group_name).eq(2).all()
        dist.destroy_process_group(group)
    del group
    gc.collect()
    sum_on_default_group = ops.all_reduce(torch.ones(1, 1), "0")
    assert sum_on_default_group.item() == 2
    resident = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(segments()), resident


@pytest.mark.slow
def test_a_thousand_groups_leak_nothing():
    with World(2) as world:
        warm, later = world.run(usage_after_groups, 20), world.run(usage_after_groups, 1000)
    for (*before, resident_before), (*after, resident_after) in zip(warm, later, strict=True):
        assert after == before
        assert resident_after - resident_before < 4096  # KiB; the store keeps each group's addresses


def backend_and_sum():
    total = ops.all_reduce(torch.ones(1, 1), "0").item()
    route = flashcomm.explain("all_reduce", torch.ones(1, 1)).routes["all_reduce"]
    return total, route.backend, "shm serves at most 64 ranks" in route.backend_reason


@pytest.mark.slow
def test_more_than_64_ranks_take_c10d():
    with World(65) as world:
        assert set(world.run(backend_and_sum)) == {(65, "c10d", True)}


def announce_and_reduce():
    flashcomm.warmup()
    os.write(sys.stdout.fileno(), b"%d\n" % os.getpid())  # one write, so that the ranks' lines cannot mix
    while True:
        ops.all_reduce(torch.ones(4, 4), "0")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_rank_and_no_file(tmp_path):
    before = our_files()
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, env=environment) as launcher:
        try:
            ranks = {int(launcher.stdout.readline()) for _ in range(2)}
            tasks = Path(f"/proc/{launcher.pid}/task")
            children = {int(pid) for task in tasks.iterdir() for pid in (task / "children").read_text().split()}
        finally:
            launcher.kill()
    assert ranks <= children
    deadline = time.monotonic() + 10
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert our_files() <= before


if __name__ == "__main__":
    launch.run_ranks(2, "cpu", announce_and_reduce)

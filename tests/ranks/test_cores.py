"""Each rank's cores and memory, and how many ranks `tp="auto"` takes."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashcomm
from callers import in_new_process
from flashcomm.ranks import cores, devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes up a sysfs. Each node is a list of CPUs; with `smt`, CPUs n and n + smt are one core."""

    def make(nodes, allowed, smt=0, quota="max"):
        files = {f"node/node{number}/cpulist": cpus for number, cpus in nodes.items()}
        for cpu in range(2 * smt):
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % smt},{cpu % smt + smt}"
            files[f"cpu/cpu{cpu}/topology/physical_package_id"] = "-1"
        for name, text in (files | {"cpu.max": f"{quota} 100000", "own": "0::/"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        for name, path in [("_SYSTEM", tmp_path), ("_CGROUPS", tmp_path), ("_OWN_CGROUPS", tmp_path / "own")]:
            monkeypatch.setattr(cores, name, path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))

    return make


TWO, FOUR = {0: "0-3", 1: "4-7"}, {0: "0-1", 1: "2-3", 2: "4-5", 3: "6-7"}
# The machine, `tp`, and then each rank's CPUs, nodes and threads.
PLACES = {
    "two nodes": ((TWO, range(8)), "auto", [("0123", [0], 4), ("4567", [1], 4)]),
    "a node of half the size": ((TWO, range(6)), "auto", [("0123", [0], 4), ("45", [1], 2)]),
    "no NUMA": (({}, range(4)), "auto", [("0123", [0], 4)]),
    "alternating CPUs": (({0: "0,2", 1: "1,3"}, range(4)), " AUTO", [("02", [0], 2), ("13", [1], 2)]),
    "hardware threads": (({0: "0-1,4-5", 1: "2-3,6-7"}, range(8), 4), "auto", [("0145", [0], 2), ("2367", [1], 2)]),
    "nodes without CPUs": (({0: "", 2: "0-1", 3: "", 70: "2-3"}, range(4)), "auto", [("01", [2], 2), ("23", [70], 2)]),
    "a cpuset of one node": ((TWO, [5, 6]), "auto", [("56", [1], 2)]),
    "a mask that grazes a node": ((TWO, range(5)), "auto", [("01234", [0], 5)]),
    "two ranks under that mask": ((TWO, range(5)), 2, [("01", [0], 2), ("23", [0], 2)]),
    "a quota of one CPU": ((TWO, range(8), 0, 150000), "auto", [("01234567", [0, 1], 1)]),
    "three ranks on two nodes": ((TWO, range(8)), 3, [("01", [0], 2), ("23", [0], 2), ("4567", [1], 4)]),
    "two ranks on four nodes": ((FOUR, range(8)), 2, [("0123", [0, 1], 4), ("4567", [2, 3], 4)]),
    "more ranks than cores": ((TWO, [0, 1, 4, 5]), 5, [("01", [0], 1)] * 3 + [("4", [1], 1), ("5", [1], 1)]),
}


@pytest.mark.parametrize(("description", "ranks", "expected"), PLACES.values(), ids=PLACES)
def test_places(description, ranks, expected, machine):
    machine(*description)
    places = cores.places(devices.count_ranks(ranks, "cpu"))
    assert [("".join(map(str, sorted(cpus))), nodes, threads) for cpus, nodes, threads in places] == expected


def test_auto_takes_the_accelerators_from_the_named_one_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert [devices.count_ranks("auto", device) for device in ("cuda", "cuda:5")] == [8, 3]
    with pytest.raises(ValueError, match="need 9 devices here, but torch finds 8"):
        flashcomm.launch(print, tp="auto", device="cuda:8")


def where_the_kernel_has_it():
    """The CPUs of all threads, and the policy of the heap."""
    cpus = {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
    maps = Path("/proc/self/numa_maps")
    return cpus, next(line.split()[1] for line in maps.open() if " heap " in line) if maps.exists() else "default"


def of_all_ranks():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, where_the_kernel_has_it())
    return found


def launch_auto_and_try_a_policy():
    assert flashcomm.launch(dist.get_world_size, tp="auto") == cores.count_nodes()
    _, before = where_the_kernel_has_it()
    cores._prefer_memory_of(cores.places(1)[0].nodes)
    return before, where_the_kernel_has_it()[1]


def launch_two():
    return flashcomm.launch(of_all_ranks, tp=2)


def test_ranks_are_pinned_and_prefer_their_nodes_memory():
    inherited, tried = in_new_process(launch_auto_and_try_a_policy)
    for (cpus, policy), place in zip(in_new_process(launch_two), cores.places(2), strict=True):
        assert cpus == {place.cpus}
        wanted = f"prefer:{place.nodes[0]}" if len(place.nodes) == 1 else "interleave:"
        assert policy.startswith(inherited if tried == inherited else wanted)  # a container may forbid policies


V1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "100000 100000\n"}, 1),
        ("0::/not/mounted", {"cpu.max": "750000 100000\n"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 2),
        ("2:cpu,cpuacct:/job\n1:memory:/", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n"}, 3),
        ("2:cpu,cpuacct:/job", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_two_ranks_on_16_cores_keep_within_a_quota(own, files, threads, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10_000, 10_016)))
    assert cores.threads_for(2) == threads


def threads_under_a_quota(folder):
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(2)
    cores._CGROUPS = folder
    return flashcomm.launch(torch.get_num_threads, tp=1)


def test_a_rank_with_a_quota_of_one_cpu_has_one_thread(tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    assert in_new_process(threads_under_a_quota, tmp_path) == 1

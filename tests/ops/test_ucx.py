"""The ucx back end between hosts made of network namespaces: what it sends, where it listens, and how it fails."""

import datetime
import logging
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import libucx
import pytest
import torch
import torch.distributed as dist

import flashcomm
from faulty_calls import reduce_until_error
from namespaces import link_traffic
from ranks import World, on_hosts, ucx

ops = torch.ops.flashcomm


def backend_of(group=None):
    flashcomm.warmup(group)
    return flashcomm.explain("all_reduce", torch.ones(1, 1), group=group).routes["all_reduce"].backend


def test_our_declarations_agree_with_ucxs_headers():
    root, include = Path(__file__).parents[2], Path(libucx.__file__).parent / "include"
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", root / "csrc", "-isystem", include]
    subprocess.run([*command, root / "tests/ucx/abi.cpp"], check=True)


@pytest.mark.on(on_hosts("011"))
def test_a_tensor_crosses_the_link_once_a_host(tp):
    x = torch.randn(1023, 1024)
    calls = {
        "exact": (lambda: tp.op("all_reduce", x), [1, 1, 1]),
        "int8": (lambda: tp.op("all_reduce", x, wire="int8"), [8.5 / 32] * 3),
        "scatter": (lambda: tp.op("reduce_scatter", x), [2 / 3, 1 / 3, 1 / 3]),
        "gather": (lambda: tp.op("all_gather", x[:341], num_tokens=1023), [1 / 3, 2 / 3, 2 / 3]),
    }
    flashcomm.warmup()
    for name, (call, shares) in calls.items():
        before = link_traffic().sent
        dist.barrier()
        call()
        dist.barrier()
        assert 1 <= (link_traffic().sent - before) / x.nbytes / shares[tp.rank] < 1.15, name


def listening_addresses():
    lines = [
        line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]
    ]
    return [fields[1] for fields in lines if fields[3] == "0A"]


@pytest.mark.on(on_hosts("011"))
def test_it_listens_only_on_the_groups_interface(tp):
    group = dist.new_group()
    dist.barrier()
    before = listening_addresses()
    dist.barrier()
    assert backend_of(group) == "ucx"
    own = bytes([10, 77, 0, int(tp.hosts[tp.rank]) + 1])[::-1].hex().upper()
    assert {address.partition(":")[0] for address in {*listening_addresses()} - {*before}} == {own}


def caught_signals():
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("SigCgt")]
    return line


def set_up_and_compare():
    os.environ["FLASHCOMM_BACKEND"] = "ucx"
    before = caught_signals(), subprocess.check_output(["env"])
    assert backend_of() == "ucx"
    assert (caught_signals(), subprocess.check_output(["env"])) == before


def test_the_programs_signals_and_environment_stay_its_own():
    with World(2) as world:
        world.run(set_up_and_compare)


@pytest.mark.on(on_hosts("011"))
def test_without_ucx_on_one_rank_all_take_c10d_and_one_line_says_what_to_install(tp):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("flashcomm").addHandler(handler)
    with pytest.MonkeyPatch.context() as patch:
        if tp.rank == 2:
            patch.setenv("FLASHCOMM_UCX", "/no/such/libucp.so")
        assert backend_of(group := dist.new_group()) == "c10d"
        assert ops.all_reduce(torch.ones(1, 1), group.group_name).item() == 3
        patch.setenv("FLASHCOMM_BACKEND", " UCX ")
        with pytest.raises(RuntimeError, match=r"FLASHCOMM_BACKEND is 'ucx', but rank 2 cannot load UCX: /no/such"):
            flashcomm.warmup(dist.new_group())
    logging.getLogger("flashcomm").removeHandler(handler)
    assert len(records) == (tp.rank == 0)
    assert all("rank 2 cannot load UCX" in (line := r.getMessage()) and 'pip install ".[ucx]"' in line for r in records)


def sum_on_the_systems_ucx():
    os.environ["FLASHCOMM_UCX"] = " System "
    assert backend_of() == "ucx"
    assert ops.all_reduce(torch.ones(300, 1024), dist.group.WORLD.group_name).eq(2).all()
    assert str(Path(libucx.__file__).parent) not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
def test_the_systems_own_ucx_if_asked_for():
    """It needs Debian's libucx0, or the like."""
    with World(2, hosts="01") as world:
        world.run(sum_on_the_systems_ucx)


def sum_beside_made_up_rdma_ports():
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/sys/class"], check=True)
    Path("/sys/class/net").mkdir()
    Path("/sys/class/net/eth0").symlink_to("/sys/devices/virtual/net/eth0")
    for port in ("1", "2"):
        (state := Path("/sys/class/infiniband/made_up/ports", port, "state")).parent.mkdir(parents=True)
        state.write_text("1: DOWN\n")
    os.environ.update(FLASHCOMM_UCX="system", FLASHCOMM_BACKEND="ucx")
    assert backend_of() == "ucx"
    state.write_text("4: ACTIVE\n")
    with pytest.raises(RuntimeError, match=r"cannot reach rank . with UCX"):  # it has left TCP for that port
        flashcomm.warmup(dist.new_group())


@pytest.mark.slow
def test_only_an_rdma_port_that_is_up_replaces_tcp():
    with World(2, hosts="01") as world:
        world.run(sum_beside_made_up_rdma_ports)


@pytest.mark.on(on_hosts("011", "01021"))
@pytest.mark.parametrize("odd_rank", [0, 2])
@pytest.mark.parametrize("op", ["reduce_scatter", "all_gather", "all_reduce"])
def test_ranks_that_disagree_all_see_both_calls(tp, odd_rank, op):
    name = dist.new_group().group_name
    calls = {
        "all_reduce": lambda rows: ops.all_reduce(torch.ones(rows, 4), name),
        "reduce_scatter": lambda rows: ops.reduce_scatter(torch.ones(rows, 4), name, tp.size),
        "all_gather": lambda rows: ops.all_gather(torch.ones(rows, 4), name, num_tokens=rows),
    }
    odd, usual = (rf"called {op}\(9 rows", r"called all_reduce\(8 rows")
    with pytest.raises(RuntimeError, match=rf"rank {odd_rank} {odd}.*{usual}|{usual}.*rank {odd_rank} {odd}"):
        calls[op](9) if tp.rank == odd_rank else calls["all_reduce"](8)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2, 3])
def test_a_killed_peer_is_named_within_a_second(victim):
    with World(4, hosts="0112") as world:
        assert world.run(backend_of) == ["ucx"] * 4
        world.start(reduce_until_error)
        time.sleep(0.2)
        world.processes[victim].kill()
        killed = time.monotonic()
        for message, raised in world.results({0, 1, 2, 3} - {victim}, timeout=30):
            assert f"rank {victim} died" in message
            assert raised - killed < 1


def impatient_group():
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    flashcomm.warmup(group)
    return group.group_name


def reduce_until_cut(name):
    with pytest.raises(RuntimeError, match="timed out after 3000 ms waiting for rank"):  # noqa: PT012
        while True:
            started = time.monotonic()
            ops.all_reduce(torch.ones(4, 8), name)
    return time.monotonic() - started


@pytest.mark.slow
def test_a_cut_link_is_an_error_at_the_timeout():
    with World(2, hosts="01") as world:
        world.start(reduce_until_cut, world.run(impatient_group)[0])
        time.sleep(0.2)
        world.network.at_switch("ip link set port1 nomaster")
        assert all(3 <= waited < 10 for waited in world.results(timeout=30))


@pytest.mark.on(ucx(2))
def test_a_long_wait_sleeps_and_ctrl_c_ends_it(tp):
    flashcomm.warmup(group := dist.new_group())
    if tp.rank == 0:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        used = time.thread_time()
        with pytest.raises(KeyboardInterrupt):
            ops.all_reduce(torch.ones(1, 1), group.group_name)
        signal.signal(signal.SIGINT, previous)
        assert time.thread_time() - used < 0.1
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"rank 0 failed in all_reduce.*KeyboardInterrupt"):
        [ops.all_reduce(torch.ones(1, 1), group.group_name) for _ in range(2)]


def sum_and_exit():
    total = ops.all_reduce(torch.ones(512, 1024), dist.group.WORLD.group_name)
    if dist.get_rank() == 0:
        os._exit(0)
    return total.eq(2).all().item()


@pytest.mark.slow
def test_a_rank_may_exit_while_its_last_bytes_are_on_a_slow_link():
    with World(2, hosts="01") as world:
        world.run(flashcomm.warmup)
        world.network.slow_down_link_to(1, rate="20mbit", latency="2s")
        world.start(sum_and_exit)
        assert world.results([1], timeout=60) == [True]


def sum_late_and_then_wait_elsewhere():
    os.environ["FLASHCOMM_UCX"] = "system"
    shaping = "/usr/sbin/tc qdisc add dev eth0 root tbf rate 100mbit burst 16k latency 50ms"
    subprocess.run(shaping.split(), check=True)
    Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 16384 16384")  # of this host's namespace
    for kilobytes in (30, 60, 120):
        assert backend_of(group := dist.new_group(timeout=datetime.timedelta(seconds=30))) == "ucx"
        time.sleep(0.2 * dist.get_rank())  # so rank 1 has all that it needs before its own bytes have left
        assert ops.all_reduce(torch.ones(kilobytes, 256), group.group_name).eq(2).all()
        dist.barrier()


@pytest.mark.slow
def test_a_call_leaves_no_bytes_behind_when_the_socket_is_full():
    """Left to itself, Debian's UCX 1.13 copies what it sends."""
    with World(2, hosts="01") as world:
        world.run(sum_late_and_then_wait_elsewhere)

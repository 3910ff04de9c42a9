"""Ranks under torchrun that do not share memory, or have little of it. This file is also the program that they run."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashcomm
from contract import check_all_gather_mm, check_reducing_ops, reducing_operands
from namespaces import PYTHON, run_isolated
from ranks import GroupSpec

TWO_HOSTS = Path(__file__).parents[2] / "benchmarks/two_hosts.sh"

ONE_HOST = """
ip link set lo up
mount -t tmpfs -o size=$1 tmpfs /dev/shm
GLOO_SOCKET_IFNAME=lo $2 -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "${@:3}"
test -z "$(ls /dev/shm)"
"""


@pytest.mark.slow
def test_two_hosts_agree_on_ucx():
    report = json.loads(run_isolated([], 'PYTHON=$1 RANKS="1 2" "${@:2}"', PYTHON, TWO_HOSTS, __file__, "1"))
    assert [rank["backend"] for rank in report] == ["ucx"] * 3
    assert all("on 2 hosts" in rank["reason"] for rank in report)


@pytest.mark.slow
@pytest.mark.parametrize(("room", "megabytes", "backend"), [("64m", 256, "shm"), ("1m", 8, "shm"), ("16k", 8, "c10d")])
def test_a_small_dev_shm(room, megabytes, backend):
    report = json.loads(run_isolated(["--net"], ONE_HOST, room, PYTHON, __file__, str(megabytes)))
    assert [rank["backend"] for rank in report] == [backend] * 2


def main(megabytes):
    dist.init_process_group("gloo")
    tp = GroupSpec("shm", dist.get_world_size())  # the default group, whichever back end it gets
    for tokens, fusion in [(5, "off"), (5, "on"), (701, "auto")]:
        x, w, bias, expected = reducing_operands(tp, tokens, [33, 0, 20][: tp.size], 515, torch.float32)
        check_reducing_ops(tp, x, w, expected, bias=bias, fusion=fusion)
        check_all_gather_mm(tp, tokens, 515, 21, torch.bfloat16, fusion=fusion)
    check_all_gather_mm(tp, 3, 40_000, 2, torch.float32)  # one row is more than a small segment's tile

    large = (torch.arange(megabytes << 18, dtype=torch.int32) % 9973).float().view(-1, 1024)
    total = tp.op("all_reduce", large * (tp.rank + 1))
    assert torch.equal(total, large * sum(range(tp.size + 1)))

    route = flashcomm.explain("all_reduce", large).routes["all_reduce"]
    report = tp.gather({"backend": route.backend, "reason": route.backend_reason})
    if tp.rank == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Ranks in containers that share /dev/shm and little else. This file is also the program that they run."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import flashcomm
from namespaces import PYTHON, run_isolated

# Each rank is process 1 of a PID namespace of its own, in a network namespace that is shared or joined by a cable.
CONTAINERS = """
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
ip link add eth0 type veth peer name eth1
for rank in 0 1; do
  ip netns add net$rank
  ip link set eth$rank netns net$rank
  ip -n net$rank address add 10.77.0.$((rank + 1))/24 dev eth$rank
  ip -n net$rank link set eth$rank up
  ip -n net$rank link set lo up
done
for rank in 0 1; do
  net=$((rank * $1))
  GLOO_SOCKET_IFNAME=eth$net ip netns exec net$net unshare --pid --fork --kill-child "$2" "$3" $rank "$4" &
  container[rank]=$!
done
until [[ -e $4/ready ]]; do kill -0 ${container[0]}; sleep 0.1; done
date +%s.%N > "$4/killed"
kill -KILL ${container[1]}
wait ${container[0]}
test -z "$(ls /dev/shm)"
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_network", [0, 1])
def test_a_peer_killed_in_another_pid_namespace(own_network, tmp_path):
    backend, raised, message = run_isolated(["--net"], CONTAINERS, str(own_network), PYTHON, __file__, tmp_path).split(
        "|"
    )
    assert backend == "shm"
    assert "rank 1 died" in message
    assert 0 < float(raised) - float((tmp_path / "killed").read_text()) < 1


def main(rank, folder):
    assert os.getpid() == 1
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    x = torch.ones(1, 1)
    try:
        for call in range(sys.maxsize):
            time.sleep(0.1 * rank)  # so that rank 0 looks whether its peer is alive
            assert torch.ops.flashcomm.all_reduce(x, "0").item() == 2
            if call == 2:
                open(f"{folder}/ready", "w").close()
    except RuntimeError as error:
        print(flashcomm.explain("all_reduce", x).routes["all_reduce"].backend, time.time(), error, sep="|")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

"""`flashcomm.launch`, and other launchers' ranks."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import flashcomm
from callers import LOOPBACK_HOST, children, free_port, in_new_process, listening_hosts
from commands import run
from flashcomm.ranks import cores, external
from ranks import World
from tiny_models import tiny, token_ids


def sum_of_ranks(scale):
    total = flashcomm.ops.all_reduce(torch.full([1, 1], scale * (dist.get_rank() + 1.0)))
    return dist.get_rank(), total.item()


def launch_and_fail():
    offset = 10
    assert flashcomm.launch(lambda scale: (sum_of_ranks(scale), offset), 2, tp=3) == ((0, 12), 10)
    assert flashcomm.launch(lambda: listening_hosts(os.getpid())) == {LOOPBACK_HOST}

    assert flashcomm.launch(lambda: safe_open.__name__, tp=1) == "safe_open"  # a native class that names no module

    def on_rank_1(fault):
        flashcomm.warmup()
        if dist.get_rank() == 1:
            fault()
        sum_of_ranks(1)

    for fault, message in [
        (lambda: {}["key"], "^rank 1 raised KeyError: 'key'$"),
        (lambda: flashcomm.ops.all_reduce(torch.ones(1, 1, dtype=torch.complex64)), "^rank 1 raised (Type|Value)Error"),
        (lambda: torch.ones(2) @ torch.ones(3), "^rank 1 raised RuntimeError: inconsistent tensor size"),
        (lambda: sys.exit(3), "^rank 1 raised SystemExit: 3$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "^rank 1 died: it was killed by SIGKILL$"),
    ]:
        with pytest.raises(RuntimeError, match=message) as caught:
            flashcomm.launch(on_rank_1, fault)
        assert "died" in message or "in on_rank_1" in str(caught.value.__cause__)
        assert children() == []
    assert not dist.is_initialized()


def test_it_returns_rank_0s_result_or_names_the_rank_that_failed():
    in_new_process(launch_and_fail)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"tp": 65}, "from 1 to 64"), ({"tp": True}, "tp is True"), ({"device": "tpu"}, "must be one of cpu, cuda, npu")],
)
def test_mistakes(keywords, message):
    with pytest.raises(ValueError, match=message):
        flashcomm.launch(print, **keywords)


@pytest.mark.slow
def test_a_program_with_no_file_and_no_guard():
    """As in a notebook, the ranks cannot import the function."""
    program = """
import flashcomm, torch
class Result(int): pass
def main(n):
    print("once on each rank")
    return Result(flashcomm.ops.all_reduce(torch.full([1, 1], n)))
result = flashcomm.launch(main, 21.0)
print(result, type(result) is Result)
"""
    result = run(sys.executable, "-c", program)
    assert (result.stdout.count("once on each rank"), result.stderr) == (2, "")
    assert result.stdout.endswith("42 True\n")


def as_a_task(variables, folder):
    os.environ.update(variables)
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(64)
    with pytest.raises(ValueError, match=r"tp is 3, but \w+ started 2 ranks"):
        flashcomm.launch(print, tp=3)
    if folder:
        tokens = flashcomm.from_pretrained(folder, tp=2).generate(token_ids(1, 5), max_new_tokens=3)
        assert torch.equal(tokens, tiny("llama").generate(token_ids(1, 5), max_new_tokens=3))
    result = flashcomm.launch(lambda: (sum_of_ranks(1), listening_hosts(os.getpid()), children()), tp="auto")
    return result, torch.get_num_threads()


@pytest.mark.parametrize(
    ("rank", "others"),
    [
        ("SLURM_PROCID", {"SLURM_NTASKS": "2", "MASTER_ADDR": "127.0.0.1"}),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}),
        ("PMI_RANK", {"PMI_SIZE": " 2", "MASTER_ADDR": "127.0.0.1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}),
    ],
    ids=["Slurm", "Open MPI", "MPICH in a Slurm job"],
)
def test_the_tasks_of_another_launcher_are_one_job(rank, others, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    port, folder = {"MASTER_PORT": free_port()}, tmp_path if rank == "SLURM_PROCID" else None
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(in_new_process, as_a_task, {rank: str(n)} | others | port, folder) for n in range(2)]
    assert [task.result() for task in tasks] == [
        (((n, 3), {LOOPBACK_HOST}, []), cores.threads_for(2)) for n in range(2)
    ]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7", "MASTER_ADDR": "127.0.0.1"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "4294967290"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"},
        {"RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["a batch script", "the shell of salloc", "one task", "a world of one"],
)
def test_a_process_that_runs_alone_starts_its_own_ranks(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert external.find_job() is None


def on_a_host_with_no_interface_named():
    """On its own host the master's name stands for the loopback, as Debian has it. So does the name 127.1."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="10.77.0.1" if rank else "127.1")
    return flashcomm.launch(sum_of_ranks, 1, tp=3), os.environ["GLOO_SOCKET_IFNAME"]


@pytest.mark.slow
def test_ranks_on_two_hosts_take_the_interface_that_reaches_the_master():
    with World(3, hosts="011") as world:
        assert world.run(on_a_host_with_no_interface_named) == [((rank, 6), "eth0") for rank in range(3)]


def test_tasks_that_cannot_find_each_other_are_told_how(monkeypatch):
    for name, value in {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="srun started 2 ranks; set MASTER_ADDR"):
        flashcomm.launch(print)
    monkeypatch.setenv("SLURM_PROCID", "2")
    with pytest.raises(ValueError, match="SLURM_PROCID is '2', but must be a whole number from 0 to 1"):
        flashcomm.launch(print)

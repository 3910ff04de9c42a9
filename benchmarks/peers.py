"""`flashcomm bench ops`, with MPICH and DeepSpeed's shm all-reduce as further baselines. `make bench` installs them.

    python benchmarks/peers.py [the options of flashcomm bench ops]

It starts itself again under mpiexec, because MPICH sums only among the ranks of an MPI job.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from flashcomm.bench import ops
from flashcomm.bench.report import Report
from flashcomm.bench.timing import Variant
from flashcomm.cli import bench
from flashcomm.ranks import run_as_rank
from flashcomm.ranks.external import find_job

BIN = Path(sys.executable).parent


def mpich() -> Variant:
    from mpi4py import MPI

    return Variant(lambda x: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x.numpy()))


def deepspeed() -> Variant:
    size, rank = dist.get_world_size(), dist.get_rank()
    port = [str(os.getpid())]  # DeepSpeed names its files in /dev/shm after this port, and never opens it
    dist.broadcast_object_list(port)
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=port[0])
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.op_builder import ShareMemCommBuilder

        library = ShareMemCommBuilder().load(verbose=False)
    dist.barrier()
    library.initialize(size, rank)
    dist.barrier()  # all ranks have mapped the files, which DeepSpeed would leave behind
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port[0]}_{rank}").unlink(missing_ok=True)
    return Variant(torch.ops.deepspeed.inference_all_reduce_.default)


def measure(args: argparse.Namespace, report: Report) -> None:
    ops.measure(args, report, {"MPICH": mpich(), "DeepSpeed shm": deepspeed()})


def run_mpiexec(ranks: int) -> int:
    local_only = ["-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"]
    # With -m mpi4py, a rank that raises ends the job. Otherwise it would wait for the others as it exits.
    program = [sys.executable, "-m", "mpi4py", *sys.argv]
    with tempfile.TemporaryDirectory(prefix="flashcomm-") as folder:
        environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PEERS_STORE": f"{folder}/store"}
        return subprocess.call([str(BIN / "mpiexec.hydra"), *local_only, "-n", str(ranks), *program], env=environment)


def main() -> int:
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    args = parser.parse_args(["ops", *sys.argv[1:]])
    if args.device != "cpu" or (find_job() and "PEERS_STORE" not in os.environ):
        parser.error("MPICH and DeepSpeed are timed on the CPU, in ranks of this script's own; use flashcomm bench ops")
    ranks = bench.prepare(args)
    if "PEERS_STORE" not in os.environ:
        return run_mpiexec(ranks)
    rank, store = int(os.environ["PMI_RANK"]), os.environ["PEERS_STORE"]
    run_as_rank(rank, [torch.device("cpu")] * ranks, dist.FileStore(store, ranks), lambda: bench.record(args, measure))
    return 0


if __name__ == "__main__":
    sys.exit(main())

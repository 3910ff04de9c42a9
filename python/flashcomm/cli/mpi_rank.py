"""What mpiexec runs when `launch` starts the ranks through it, as it must for MPICH to take part in a benchmark."""

import os
import pickle
import sys
from pathlib import Path

from flashcomm.cli.launch import one_line, work_as_rank

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["PMI_RANK"])
    try:
        work_as_rank(rank, *pickle.loads((folder / "job").read_bytes()))
    except Exception as error:
        (folder / "failure").write_text(f"rank {rank}: {one_line(error)}")
        os._exit(1)  # MPI's own exit would wait for the other ranks

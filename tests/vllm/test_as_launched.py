"""vLLM as users run it: an engine process and two workers, each of which finds the plug-in by itself."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from engines import ours


def test_the_default_executor(request, qwen2, tmp_path):
    results, log = tmp_path / "results.json", tmp_path / "log"
    here = Path(__file__).parent
    environment = os.environ | {"FLASHCOMM_VLLM": "1", "PYTHONPATH": str(here.parent / "python")}
    command = [sys.executable, here / "default_executor.py", qwen2, results]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        stock_tokens = request.getfixturevalue("stock_tokens")  # meanwhile, on the other core
        assert process.wait(600) == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    tokens, ops = json.loads(results.read_text())
    assert tokens == stock_tokens[:1]
    assert ops == [ours(4), ours(4)]
    assert log.read_text().count("flashcomm took 4 of 4 row-parallel layers, on shm") == 1

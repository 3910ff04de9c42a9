"""Private mounts and networks for test processes. As root, or wherever user namespaces are allowed."""

import os
import subprocess
import sys

PYTHON = sys.executable


def unshare(*flags):
    return ["unshare", *([] if os.geteuid() == 0 else ["--user", "--map-root-user"]), *flags]


def run_isolated(flags, script, *args, timeout=300):
    """Runs a bash script in new namespaces, which end with it. Returns its standard output."""
    command = [*unshare("--pid", "--fork", "--kill-child", "--mount-proc", *flags), "bash", "-euc", script, "-", *args]
    command = ["chrt", "--batch", "0", *command]  # for gloo's sake, as in ranks.py
    environment = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.getenv("PYTHONPATH")])])
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout

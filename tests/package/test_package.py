"""The sdist builds, under pip's isolation, into a wheel that works away from the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", *folder.glob("*.tar.gz"), cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """A new environment with the wheel installed. It borrows torch and transformers from this one."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    run(folder / "bin/pip", "install", "--no-deps", wheel, cwd=folder)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def test_contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "flashcomm/py.typed" in names
    assert all(name.startswith("flashcomm") and "stand_in" not in name for name in names)
    assert f"Requires-Dist: torch=={torch.__version__.partition('+')[0]}\n" in metadata
    assert f'Requires-Dist: torch_npu=={torch.__version__.partition("+")[0]}.*; extra == "ascend"' in metadata
    assert "License-Expression: Apache-2.0" in metadata


def test_runs_a_model(environment):
    found = run(environment / "bin/python", "-c", "import flashcomm; print(flashcomm.__file__)", cwd=environment)
    assert found.startswith(str(environment))
    generate = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--tp", "2", "--max-new-tokens", "12", "--json"]
    prompt = ["--prompt", "What is the capital of France?"]
    report = json.loads(run(environment / "bin/flashcomm", *generate, *prompt, cwd=environment))
    assert "Paris" in report["text"]
    assert report["backend"] == "shm"

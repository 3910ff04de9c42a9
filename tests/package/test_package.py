"""The sdist builds, under pip's isolation, into a wheel that works away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.timeout(1800)  # without ccache, the first test waits for a whole build

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    run("tar", "--extract", "--strip-components=1", "--file", *folder.glob("*.tar.gz"), cwd=folder)
    # With the environment and the build where the checkout has them, ccache knows the compilations from `make install`.
    (folder / ".venv").symlink_to(sys.prefix)
    build = ["wheel", "--no-deps", "--no-cache-dir", "--config-settings=build-dir=build/wheel", "."]
    run(folder / ".venv/bin/python", "-m", "pip", *build, cwd=folder, CCACHE_BASEDIR=str(folder))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """A new environment with the wheel installed. It borrows torch and transformers from this one."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", wheel, cwd=folder)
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


@pytest.mark.parametrize("transformers", ["5.5.4", "5.19.0"], ids=["vllm-ascend-0.23", "vllm-ascend-0.35"])
def test_an_engines_pins_are_kept(wheel, tmp_path, transformers):
    """pip plans to add only flashcomm to an environment that has records of the engine's versions."""
    venv.create(tmp_path)
    release = torch.__version__.partition("+")[0]
    pins = {"torch": f"{release}+cpu", "torch_npu": f"{release}.post4", "transformers": transformers}
    pins["cloudpickle"] = "3.0.0"  # which vLLM needs too
    pins["gguf"] = "0.19.0"  # which pins nothing of the engine's
    for name, version in pins.items():
        record = next(tmp_path.glob("lib/*/site-packages")) / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    plan = ["install", "--quiet", "--dry-run", "--no-index", "--report", "-", f"{wheel}[ascend,models]"]
    report = run(sys.executable, "-m", "pip", "--python", tmp_path / "bin/python", *plan, cwd=tmp_path)
    assert [package["metadata"]["name"] for package in json.loads(report)["install"]] == ["flashcomm"]


def test_runs_a_model(environment):
    found = run(environment / "bin/python", "-c", "import flashcomm; print(flashcomm.__file__)", cwd=environment)
    assert found.startswith(str(environment))
    generate = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--tp", "2", "--max-new-tokens", "12", "--json"]
    prompt = ["--prompt", "What is the capital of France?"]
    command = [environment / "bin/flashcomm", *generate, *prompt]
    result = subprocess.run(command, cwd=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    report = json.loads(result.stdout)
    assert "Paris" in report["text"]
    assert report["backend"] == "shm"


@pytest.fixture(scope="module")
def cmake_prefix(environment):
    found = run(
        environment / "bin/python", "-c", "import flashcomm; print(flashcomm.cmake_prefix_path)", cwd=environment
    )
    assert found.startswith(str(environment))
    return "-DCMAKE_PREFIX_PATH=" + found.strip()


def test_the_cpp_example_runs_with_no_python(cmake_prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples/cpp", "-B", ".", cmake_prefix, cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    libraries = [line.split()[0] for line in run("ldd", "fc1_block", cwd=tmp_path).splitlines()]
    assert "libflashcomm.so" in libraries
    assert not [name for name in libraries if "python" in name]
    for backend in ("shm", "c10d"):
        output = run("ctest", "--verbose", "--no-tests=error", cwd=tmp_path, FLASHCOMM_BACKEND=backend)
        assert all(f"rank {rank} on {backend}" in output for rank in range(2))


@pytest.mark.parametrize(("version", "message"), [("2.1.0+cpu", "but torch 2.1.0 was found"), (None, "no torch here")])
def test_cmake_names_a_wrong_torch(cmake_prefix, tmp_path, version, message):
    if version:
        (tmp_path / "version.py").write_text(f"__version__ = '{version}'")
    options = [cmake_prefix, f"-Dflashcomm_TORCH_ROOT={tmp_path}"]
    with pytest.raises(AssertionError, match=message.replace(" ", r"\s+")):
        run("cmake", "-S", ROOT / "examples/cpp", "-B", "build", *options, cwd=tmp_path)

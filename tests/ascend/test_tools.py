"""The commands for those who have the hardware, and our declarations of torch_npu's functions."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch_npu

from commands import run_forked
from flashcomm import profile
from tiny_models import tiny

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def flashcomm(*arguments):
    result = run_forked("flashcomm", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_check():
    table = flashcomm("check", "--tp", "2", "--device", "npu")
    assert "84 of 84 cases are right" in table
    assert "| ascend ai_cpu" in table


def test_doctor():
    report = flashcomm("doctor")
    for expected in (torch.npu.get_device_name(), "CANN              9.1.0", torch_npu.__version__.partition("+")[0]):
        assert expected in report


def test_our_signatures_match_the_wheels_headers(tmp_path):
    torch_root = Path(torch.__file__).parent
    roots = [torch_root / "include", torch_root.parents[3] / "include"]  # the latter is conda's
    includes = [
        *roots,
        *(root / "torch/csrc/distributed" for root in roots),
        Path(torch_npu.__file__).parent / "include",
    ]
    flags = [f"-isystem{path}" for path in includes] + [f"-I{HERE.parents[1] / 'csrc'}"]
    run(os.getenv("CXX", "c++"), "-std=c++20", "-w", *flags, "-c", HERE / "signatures.cpp", "-o", tmp_path / "check.o")

    # The names that the compiler gave to the headers' functions are the ones that we look up.
    needed = run("nm", "--undefined-only", "--format=just-symbols", tmp_path / "check.o").split()
    ours = [
        text for text in (HERE.parents[1] / "csrc/backends/ascend/symbols.h").read_text().split('"') if text[:2] == "_Z"
    ]
    assert len(ours) == 3
    assert set(ours) <= set(needed)


def test_tune_measures_the_comm_modes(tmp_path):
    tiny("qwen3", hidden_size=256, intermediate_size=512, num_hidden_layers=1).half().save_pretrained(tmp_path)
    options = ["--device", "npu", "--tokens", "33", "--rounds", "1", "--output", tmp_path / "profile.json"]
    report = flashcomm("tune", tmp_path, *options)
    assert "fused, ai_cpu" in report
    assert profile.read(tmp_path / "profile.json")[:3] == (torch.npu.get_device_name(), "ascend", 2)

"""The commands for those who have the hardware, and our declarations of torch_npu's functions."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch_npu

from commands import run_forked
from flashcomm import _ops, profile
from flashcomm.cli import check_cases, check_tiny
from npu_ranks import npu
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


@pytest.mark.parametrize(
    ("only", "count", "route"),
    [
        ("small", 84, "ascend ai_cpu"),
        ("graph", 15, "ascend aiv"),
        ("nz", 12, "ascend aiv"),
        ("model AUTO int8 mm_reduce_scatter", 1, "ascend aiv"),
        ("kernel", 39, "add_rms_norm_dynamic_quant"),
        ("tiny bfloat16 static qwen3_moe", 1, "fast route"),
        ("wire", 2, "ascend int8 wire"),
    ],
)
def test_check(only, count, route, tmp_path):
    report = tmp_path / "report.md"
    printed = flashcomm("check", "--tp", "2", "--device", "npu", "--report", report, "--only", *only.split())
    assert f"{count} of {count} cases are right" in printed
    assert f"| {route}" in printed
    assert printed.startswith(report.read_text())
    assert len(report.read_text().splitlines()) > count


@pytest.mark.on(npu(1))
@pytest.mark.parametrize("kernel", ["norm_to_dynamic", "norm_to_static"])
def test_check_finds_a_kernel_that_loses_its_bias(tp, kernel):
    def without_bias_on_npu(x, weight, residual, offset, bias, *others, norm=_ops.norm):
        return norm(x, weight, residual, offset, bias if x.is_cpu else None, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ops, "norm", without_bias_on_npu)
        assert check_cases.judge(check_cases.Case(kernel, torch.bfloat16, "plain", "kernel"), tp.group, "npu").failure


@pytest.mark.on(npu(2))
def test_check_times_fusion_and_fc1(tp):
    """At sizes that the stand-in can manage."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(check_cases._SHAPES, "time", [(33, 256, 288)])
        patch.setattr(check_tiny, "_QWEN3_8B", {"hidden_size": 32, "intermediate_size": 64, "head_dim": 4})
        patch.setattr(check_tiny, "_PREFILLS", [33])
        patch.setattr(check_cases, "_ROUNDS", 1)
        cases = [case for case in check_cases.all_cases("npu") if case.kind == "time" and case.op != "mm_all_reduce"]
        assert len(cases) == 6
        for case in cases:
            verdict = check_cases.judge(case, tp.group, "npu")
            names = ("FC1 on", "FC1 off") if case.op == "prefill" else ("fused", "unfused")
            assert not verdict.failure
            assert re.fullmatch(r"33 tokens: {} \S+ ms, {} \S+ ms".format(*names), verdict.note)


def test_a_refusal_spoils_no_other_row_of_check(tmp_path):
    only = ["--report", tmp_path / "report.md", "--only", "small", "float16", "mm_reduce_scatter"]
    result = run_forked("flashcomm", "check", "--tp", "2", "--device", "npu", *only, STAND_IN_FAULTY_MODE="aiv")
    rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("| mm_")]
    assert [row[3].strip() for row in rows if "FAILED" in row[7]] == ["auto", "aiv"], result.stdout
    assert "| ascend ai_cpu" in result.stdout
    assert "4 of 6 cases are right" in result.stdout
    assert result.returncode == 1
    assert (tmp_path / "report.md").read_text().count("FAILED") == 2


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
    needed = run("nm", "--format=just-symbols", tmp_path / "check.o").split()
    ours = [
        text
        for text in (HERE.parents[1] / "csrc/comm/backends/ascend/symbols.h").read_text().split('"')
        if text[:2] == "_Z"
    ]
    assert len(ours) == 4
    assert set(ours) <= set(needed)


def test_tune_measures_the_comm_modes(tmp_path):
    tiny("qwen3", hidden_size=256, intermediate_size=512, num_hidden_layers=1).half().save_pretrained(tmp_path)
    options = ["--tp", "2", "--device", "npu", "--tokens", "33", "--rounds", "1", "--output", tmp_path / "profile.json"]
    report = flashcomm("tune", tmp_path, *options)
    assert "fused, aiv" in report
    assert "ai_cpu" not in report
    assert profile.read(tmp_path / "profile.json")[:3] == (torch.npu.get_device_name(), "ascend", 2)

"""The stand-in's C functions against the ACL and HCCL headers in torch_npu's wheel."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch_npu

HERE = Path(__file__).parent
INCLUDE = Path(torch_npu.__file__).parent / "include"
FOLDERS = [INCLUDE / "third_party" / library / "inc" for library in ("acl", "hccl")]


def names(pattern, paths):
    return {name for path in paths for name in re.findall(pattern, path.read_text(errors="replace"), re.MULTILINE)}


@pytest.mark.slow
def test_entry_points_compile_against_the_vendors_headers(tmp_path):
    headers = [*FOLDERS[0].glob("acl/*.h"), FOLDERS[1] / "hccl/hccl.h"]
    declared = names(r"^(?:ACL_FUNC_VISIBILITY|extern|inline|HcclResult)[\w\s*]*?\b((?:acl|Hccl)\w+)\s*\(", headers)
    sources = list(HERE.glob("stand_in/*.cpp"))
    implemented = names(r"^CANN_API [^(]*?(\w+)\(", sources) & declared
    ignored = names(r"^ACCEPTED\((\w+)\)", sources) & declared
    assert {"aclrtMalloc", "aclrtMemcpyAsync", "aclmdlRICaptureBegin", "HcclAllReduce"} <= implemented
    assert len(implemented) >= 70

    lines = [*map("IMPLEMENTED({})".format, implemented), *map("IGNORED({})".format, ignored)]
    (tmp_path / "entry_points.inc").write_text("\n".join(sorted(lines)))
    flags = ["-std=c++20", "-w", "-fsyntax-only", *(f"-I{path}" for path in (tmp_path, INCLUDE, *FOLDERS))]
    command = [os.getenv("CXX", "c++"), *flags, HERE / "entry_points.cpp"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

"""Report versions, chips, CPU features and usable back ends."""

import argparse
import os
import platform
import shutil
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import flashcomm
from flashcomm._native import _C, TORCH_VERSION, device_name

_SETTINGS = ("FLASHCOMM_", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC", "HCCL_OP_EXPANSION_MODE", "TASK_QUEUE_ENABLE")
_FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512_bf16", "avx512_vnni", "amx_bf16", "asimd", "asimddp", "bf16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    report = versions() | {
        "config": _config_state(),
        "back end shm": _shm_state(),
        "back end ucx": _ucx_state(),
        "back end c10d": _c10d_state(),
        "back end ascend": "usable" if _has_npu() else "not usable: it needs torch_npu and an NPU",
    }
    for name, value in report.items():
        print(f"{name:<18}{value}")
    return 0


def versions() -> dict[str, str]:
    """The software and the hardware."""
    fastest, *others = _C.cpu_kernels()
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return {
        "flashcomm": f"{flashcomm.__version__}, built against torch {TORCH_VERSION}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": _version_of("transformers"),
        "torch_npu": _version_of("torch_npu"),
        **_npu_versions(),
        "cpu": f"{device_name('cpu')}, {len(os.sched_getaffinity(0))} usable",
        "cpu features": " ".join(flag for flag in _FEATURES if flag in Path("/proc/cpuinfo").read_text().split())
        or "none that flashcomm uses",
        "cpu kernels": fastest + (f" (also {', '.join(others)})" if others else ""),
        "settings": " ".join(settings) or "defaults",
    }


def _has_npu() -> bool:
    return hasattr(torch, "npu") and torch.npu.is_available()


def _npu_versions() -> dict[str, str]:
    if not _has_npu():
        return {}
    npu = torch.get_device_module("npu")
    name = npu.get_device_name()
    return {
        "chip": f"{npu.device_count()} x {name} ({_C.ascend_generation(name)})",
        "CANN": npu.utils.get_cann_version("CANN") or "unknown",
        "driver": npu.utils.get_cann_version("DRIVER") or "unknown",
        "ops-nn": npu.utils.get_cann_version("ops_nn") or "unknown",
        "ops-transformer": npu.utils.get_cann_version("ops_transformer") or "unknown",
    }


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _shm_state() -> str:
    return _obstacle_to("shm") or f"usable, {shutil.disk_usage('/dev/shm').free >> 20} MiB free in /dev/shm"


def _ucx_state() -> str:
    chosen = os.environ.get("FLASHCOMM_BACKEND", "")
    os.environ["FLASHCOMM_BACKEND"] = "ucx"  # on one host it is only taken by name
    try:
        return _obstacle_to("ucx") or "usable, for ranks on several hosts"
    finally:
        os.environ["FLASHCOMM_BACKEND"] = chosen


def _obstacle_to(backend: str) -> str:
    """Sets up a group of one, as a real run would."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        flashcomm.warmup()
        route = flashcomm.explain("all_reduce", torch.empty(1, 1)).routes["all_reduce"]
    except (RuntimeError, ValueError) as error:
        return f"not usable: {error}"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "" if route.backend == backend else f"not used: {route.backend_reason}"


def _c10d_state() -> str:
    usable = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available() and torch.cuda.is_available()}
    return "usable over " + ", ".join(name for name, found in usable.items() if found)


def _config_state() -> str:
    try:
        return str(flashcomm.Config.from_env())
    except ValueError as error:
        return f"invalid: {error}"

"""Finds the torch to build against: a scikit-build-core metadata provider, and a script for CMake.

Each torch_npu pins its own torch, so the build uses the one that is installed and pins the wheel to it.
"""

import site
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

DEFAULT_VERSION = "2.13.0"


def find() -> metadata.Distribution | None:
    # pip's build isolation takes the environment's site-packages off sys.path, but `site` still knows them.
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return next(iter(metadata.distributions(name="torch", path=sys.path + user_site + site.getsitepackages())), None)


def release() -> str:
    torch = find()
    return torch.version.partition("+")[0] if torch else DEFAULT_VERSION


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [] if find() else [f"torch=={DEFAULT_VERSION}"]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "dependencies": [f"torch=={release()}", "cloudpickle>=2"],
        "optional-dependencies": {"ascend": [f"torch_npu=={release()}.*"]},  # post-releases too
    }


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True, "optional-dependencies": True}


if __name__ == "__main__":
    found = find()
    if found is None:
        sys.exit(f"torch is not installed for {sys.executable}; run: pip install torch=={DEFAULT_VERSION}")
    print(found.locate_file("torch"), release(), sep=";", end="")

"""FLASHCOMM_VLLM, as vLLM's own loader of plug-ins meets it."""

import os
import subprocess
import sys

import pytest

from engines import fresh_ranks, plugin_log
from ranks import RankError


def _load_plugins(**environment):
    """Whether loading the plug-ins changed vLLM's workers, and whether it changed the key of its compile cache."""
    from vllm import envs
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    os.environ.update(environment)
    before = WorkerWrapperBase.init_device, envs.compile_factors()
    load_general_plugins()
    return WorkerWrapperBase.init_device is not before[0], envs.compile_factors() != before[1]


@pytest.mark.parametrize(
    ("switch", "on"),
    [(None, False), ("", False), ("0", False), (" Off", False), ("FALSE", False), ("1", True), ('"Yes"\r', True)],
)
def test_the_switch(switch, on):
    with fresh_ranks(switch, 1) as ranks:
        assert ranks.run(_load_plugins) == [(on, on)]


def test_a_wrong_value_stops_vllm():
    with fresh_ranks("auto", 1) as ranks, pytest.raises(RankError, match="FLASHCOMM_VLLM is 'auto', but must be 1"):
        ranks.run(_load_plugins)


def _cache_key(**environment):
    from vllm import envs

    _load_plugins(**environment)
    return envs.compile_factors()


def test_settings_that_a_graph_holds_are_in_the_cache_key():
    keys = []
    for fusion in ("on", "off", "on"):
        with fresh_ranks("1", 1) as ranks:
            keys += ranks.run(_cache_key, FLASHCOMM_FUSION=fusion)
    assert keys[0] == keys[2] != keys[1]


def _copied_to_ray_workers():
    from vllm.ray.ray_env import get_env_vars_to_copy

    _load_plugins(FLASHCOMM_BACKEND="c10d")
    return get_env_vars_to_copy()


def test_ray_workers_get_our_variables():
    with fresh_ranks("1", 1) as ranks:
        assert {"FLASHCOMM_VLLM", "FLASHCOMM_BACKEND"} <= ranks.run(_copied_to_ray_workers)[0]


def _load_into(release):
    import vllm

    vllm.__version__ = release
    with plugin_log() as log:
        return _load_plugins(), log


@pytest.mark.parametrize("release", ["0.18.0", "0.320.1", "dev"])
def test_an_unknown_release_is_left_as_it_is(release):
    line = f"flashcomm leaves vLLM {release} as it is: it knows only releases 0.32 and 0.35"
    with fresh_ranks("1", 1) as ranks:
        assert ranks.run(_load_into, release) == [((False, False), [line])]


@pytest.mark.parametrize("switch", ["", '\ufeff"Off"\r'])
def test_when_off_it_imports_neither_torch_nor_flashcomm(switch):
    script = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["flashcomm"].load()()
print(*{"flashcomm_vllm", "flashcomm", "torch", "vllm"} & set(sys.modules))
"""
    environment = os.environ | {"FLASHCOMM_VLLM": switch}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "flashcomm_vllm\n"

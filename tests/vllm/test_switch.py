"""FLASHCOMM_VLLM, as vLLM's own loader of plug-ins meets it."""

import os
import subprocess
import sys
from unittest import mock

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


def _start_a_worker_on_cuda():
    """Whether the plug-in will meet the models that the worker loads, and its log."""
    from vllm.model_executor.model_loader import base_loader
    from vllm.platforms import current_platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    before = base_loader.initialize_model
    WorkerWrapperBase.init_device = lambda _: None
    _load_plugins()
    with plugin_log() as log, mock.patch.object(type(current_platform), "device_type", "cuda"):
        WorkerWrapperBase.init_device(None)
    return base_loader.initialize_model is not before, log


@pytest.mark.parametrize("asked", [{}, {"FLASHCOMM_FUSION": "on"}, {"FLASHCOMM_FC1_MIN_TOKENS": 512}], ids=str)
def test_on_cuda_it_takes_nothing_unless_asked(asked):
    line = "flashcomm takes nothing on cuda unless FLASHCOMM_FUSION or FLASHCOMM_FC1 is on"
    with fresh_ranks("1", 1, **asked) as ranks:
        assert ranks.run(_start_a_worker_on_cuda) == [(True, []) if asked else (False, [line])]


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

import dataclasses
import inspect
import os

import pytest

import cpp_probe
from ranks import RankError, World, c10d, run_test, shm, subgroups

os.environ["FLASHCOMM_PROFILE"] = "off"  # a profile in the user's home must not change the routes under test
_worlds = {}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the contract suite on cpu, cuda (over gloo) or npu tensors")


def pytest_configure(config):
    config.addinivalue_line("markers", "on(groups): run the test on every rank of each of these groups")


def contract_groups(device):
    if device == "cpu":
        return shm(1, 2, 3, 4, 8) + subgroups("shm") + c10d(1, 2, 3, 4, 8) + subgroups("c10d")
    if device == "npu":
        from npu_ranks import npu, npu_subgroups

        return npu(2, 4, 8) + npu_subgroups()
    return [dataclasses.replace(tp, device=device) for tp in c10d(1, 2, 3, 4) + subgroups("c10d")]


def pytest_generate_tests(metafunc):
    if "tp" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        groups = marker.args[0] if marker else contract_groups(metafunc.config.getoption("device"))
        metafunc.parametrize("tp", groups, ids=str)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    kwargs = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if "tp" not in kwargs:
        return None
    key = kwargs["tp"].world_size, "hccl" if kwargs["tp"].device == "npu" else "gloo"
    if key not in _worlds:
        _worlds[key] = World(*key)
    try:
        _worlds[key].run(run_test, pyfuncitem.module.__name__, pyfuncitem.originalname, kwargs)
    except (RankError, KeyboardInterrupt):
        _worlds.pop(key).close()  # its ranks may be out of step
        raise
    return True


@pytest.fixture(scope="session")
def built_probe():
    cpp_probe.build()


def pytest_sessionfinish():
    for world in _worlds.values():
        world.close()

"""Runs the tests that take `tp` on pools of ranks, and sorts the tests into tiers."""

import collections
import dataclasses
import gc
import inspect
import os

import pytest
import torch.distributed as dist

from ranks import HELPERS, World, c10d, on_hosts, run_test, shm, subgroups, ucx

pytest.register_assert_rewrite(*HELPERS)
os.environ["FLASHCOMM_PROFILE"] = "off"  # a profile in the user's home must not change the routes under test
MAX_GROUPS = 16  # then a pool is replaced: each group that a test leaves behind has a thread that polls
_worlds = {}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the contract suite on cpu, cuda (over gloo) or npu tensors")


def contract_groups(device):
    """The groups that run every case of the contract suite, and those that run one case of each of its tests."""
    if device == "cpu":
        sampled = shm(1, 4, 8) + c10d(1, 4, 8) + ucx(1, 4) + on_hosts("01021", "012333")
        sampled += subgroups("shm") + subgroups("c10d") + subgroups("ucx")[:1]
        return shm(2, 3) + c10d(2, 3) + ucx(2, 3) + on_hosts("011"), sampled
    if device == "npu":
        from npu_ranks import npu, npu_subgroups

        return npu(2), npu(4, 8) + npu_subgroups()
    return [dataclasses.replace(tp, device=device) for tp in c10d(1, 2, 3, 4) + subgroups("c10d")], []


def pytest_generate_tests(metafunc):
    if "tp" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        full, sampled = (marker.args[0], []) if marker else contract_groups(metafunc.config.getoption("device"))
        metafunc.parametrize("tp", full + sampled, ids=str)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    _, sampled = contract_groups(config.getoption("device"))
    cases = collections.defaultdict(list)
    for item in (item for item in items if "tp" in item.fixturenames):
        tp = item.callspec.params["tp"]
        if tp.world_size > 3 or tp.hosts:
            item.add_marker("slow")
        if tp in sampled and not item.get_closest_marker("on"):
            cases[item.function, sampled.index(tp)].append(item)
    # Each of these groups takes the next case of a test, so that together they take all.
    chosen = {alike[turn % len(alike)] for (_, turn), alike in cases.items()}
    repeats = {item for alike in cases.values() for item in alike} - chosen
    items[:] = [item for item in items if item not in repeats]


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise walk all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    kwargs = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if "tp" not in kwargs:
        return None
    tp = kwargs["tp"]
    key = tp.world_size, "hccl" if tp.device == "npu" else "gloo", tp.hosts
    if key not in _worlds:
        _worlds[key] = World(*key[:2], hosts=tp.hosts)
    try:
        _worlds[key].run(run_test, pyfuncitem.module.__name__, pyfuncitem.originalname, kwargs)
    except BaseException:  # a failure, a timeout or Ctrl-C may leave the ranks out of step
        _worlds.pop(key).close()
        raise
    if _worlds[key].run(dist.get_pg_count)[0] > MAX_GROUPS:
        _worlds.pop(key).close()
    return True


@pytest.fixture(scope="session")
def built_probe():
    import cpp_probe

    cpp_probe.build()


def pytest_sessionfinish():
    for world in _worlds.values():
        world.close()

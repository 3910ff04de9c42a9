import functools

import pytest

from models import random_model, save
from workers import playing, run

SOCS = {"A2": "Ascend910B3", "A3": "Ascend910_9391"}


def pytest_generate_tests(metafunc):
    """A test runs on an A2, and on an A3 too if it is marked so."""
    chips = SOCS if metafunc.definition.get_closest_marker("each_chip") else ["A2"]
    metafunc.parametrize("chip", chips, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.callspec.params["chip"])  # each change of chip imports vLLM again


@pytest.fixture(scope="session", autouse=True)
def chip(request):
    with playing(SOCS[request.param]):
        yield request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder of a family's model."""
    return functools.cache(lambda family, save=save: save(random_model(family), tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def stock(chip):
    """Returns the first rank's run without the plug-in."""
    return functools.cache(lambda folder, **settings: run(folder, {}, **settings)[0])

import contextlib
import functools

import pytest

from checkpoints import save_model
from engines import MIN_TOKENS, fresh_ranks, generate


@pytest.fixture(scope="session", autouse=True)
def _compile_cache(tmp_path_factory):
    """One cache for all engines, with and without the plug-in. It starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial compilation for each instruction set
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a family's model."""
    return functools.cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def qwen2(models):
    return models("qwen2")


class Pool:
    """Two ranks with these variables. After a failure, which may leave them out of step, they are replaced."""

    def __init__(self, switch, **variables):
        self._start, self._ranks = functools.partial(fresh_ranks, switch, **variables), None

    def run(self, function, *args, **kwargs):
        self._ranks = self._ranks or self._start()
        try:
            return self._ranks.run(function, *args, **kwargs)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._ranks:
            self._ranks.close()
        self._ranks = None


def _pool(switch, **variables):
    @pytest.fixture(scope="session")
    def pool():
        with contextlib.closing(Pool(switch, **variables)) as ranks:
            yield ranks

    return pool


stock = _pool(None)
plugged = _pool("1")
sharded = _pool("1", FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS)
fused = _pool("1", FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS, FLASHCOMM_FUSION="on", FLASHCOMM_ALIGN=16)


@pytest.fixture(scope="session")
def expected(stock):
    """Gives stock vLLM's run of a model."""
    return functools.cache(lambda model, **settings: stock.run(generate, model, **settings)[0])

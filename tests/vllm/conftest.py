import pytest
from checkpoints import save_qwen2
from engines import fresh_ranks, generate


@pytest.fixture(scope="session", autouse=True)
def _compile_cache(tmp_path_factory):
    """One cache for all engines, with and without the plug-in. It starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial compilation for each instruction set
        yield


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    return save_qwen2(tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="session")
def stock():
    with fresh_ranks(None) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def stock_tokens(stock, qwen2):
    return stock.run(generate, qwen2, enforce_eager=True)[0].tokens


@pytest.fixture(scope="session")
def plugged():
    with fresh_ranks("1") as ranks:
        yield ranks

import pytest

from commands import EXAMPLES, TORCHRUN, run_forked


@pytest.mark.parametrize(
    ("example", "ranks", "output"),
    [
        ("ops.py", 2, "mm_all_reduce on shm, fused"),
        ("decoder_block.py", 3, "301 tokens, 101 on each rank"),
        pytest.param("engine_block.py", 2, "the logits equal transformers'", marks=pytest.mark.slow),
        pytest.param("transformers_model.py", 2, "The capital of France is Paris", marks=pytest.mark.slow),
    ],
)
def test_example(example, ranks, output):
    torchrun = [*TORCHRUN[2:], "--start-method=fork", "--run-path", f"--nproc-per-node={ranks}"]
    result = run_forked(*torchrun, EXAMPLES / example)
    assert result.returncode == 0, result.stderr
    assert output in result.stdout

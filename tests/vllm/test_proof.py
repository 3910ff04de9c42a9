"""On a release that it has not seen, the plug-in takes the parts that compute what vLLM's own do, and no others."""

import contextlib
import functools
from unittest import mock

import pytest

from checkpoints import BLOCKS, save_w8a8
from engines import assert_same, fresh_ranks, generate, own_ops, start_eager, unseen_release

PROVED = "; proved on this model"
DIFFERS = "unproven on vLLM 0.99.0: results differ"


@contextlib.contextmanager
def wrapped(kind, name, wrapper):
    """The wrapper gets the method's own call, and then its arguments."""
    own = getattr(kind, name)
    with mock.patch.object(kind, name, functools.wraps(own)(lambda *args, **kwargs: wrapper(own, *args, **kwargs))):
        yield


def norm_with_another_epsilon():
    from vllm.model_executor.layers.layernorm import RMSNorm

    def forward(own, norm, *args):
        with mock.patch.object(norm, "variance_epsilon", 10 * norm.variance_epsilon):
            return own(norm, *args)

    return wrapped(RMSNorm, "forward", forward)


def one_row_that_scales():
    from vllm.model_executor.layers.linear import RowParallelLinear

    return wrapped(RowParallelLinear, "forward", lambda own, row, x: own(row, 1.01 * x if "1.mlp" in row.prefix else x))


def columns_that_scale_on_one_rank():
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    return wrapped(ColumnParallelLinear, "forward", lambda own, layer, x: own(layer, (1 + 0.01 * layer.tp_rank) * x))


def matmul_that_scales():
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    return wrapped(UnquantizedLinearMethod, "apply", lambda own, *args, **kwargs: 1.01 * own(*args, **kwargs))


def layer_that_needs_tensors():
    from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer

    def forward(own, *args, **kwargs):
        hidden, residual = own(*args, **kwargs)
        return -hidden, residual

    return wrapped(Qwen3DecoderLayer, "forward", forward)


def layer_that_sums_what_is_not_summed():
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer

    def forward(own, layer, *args, **kwargs):
        hidden, residual = own(layer, *args, **kwargs)
        return hidden if layer.mlp.down_proj.reduce_results else tensor_model_parallel_all_reduce(hidden + 0), residual

    return wrapped(Qwen3DecoderLayer, "forward", forward)


@contextlib.contextmanager
def mlp_that_sums_for_its_row():
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.models.qwen2 import Qwen2MLP

    def row(own, layer, x):
        return (layer.quant_method.apply(layer, x, None), None) if hasattr(layer, "is_partial") else own(layer, x)

    def mlp(own, block, x):
        with mock.patch.object(block.down_proj, "is_partial", True, create=True):
            return tensor_model_parallel_all_reduce(own(block, x) + 0)

    with wrapped(RowParallelLinear, "forward", row), wrapped(Qwen2MLP, "forward", mlp):
        yield


@contextlib.contextmanager
def row_with_another_argument():
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.models.qwen2 import Qwen2MLP

    def mlp(_, block, x):
        return block.down_proj(block.act_fn(block.gate_up_proj(x)[0]), 2)[0]

    with (
        wrapped(RowParallelLinear, "forward", lambda own, layer, x, scale=1: own(layer, scale * x)),
        wrapped(Qwen2MLP, "forward", mlp),
    ):
        yield


def gather_in_reverse():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    return wrapped(CpuCommunicator, "all_gather", lambda own, self, x, dim=-1: own(self, x, dim).flip(dim))


def _generate(model, change=contextlib.nullcontext, **settings):
    with unseen_release(), change():
        return generate(model, **settings)


@pytest.mark.parametrize(
    ("family", "implementation"), [("llama", "transformers"), ("qwen3", "vllm"), ("qwen3_moe", "vllm")]
)
def test_it_takes_all_that_it_takes_on_a_known_release(fused, expected, models, family, implementation):
    model = models(family)
    known, runs = (fused.run(run, model, model_impl=implementation) for run in (generate, _generate))
    assert_same(runs, expected(model))
    assert runs[0].log == [known[0].log[0].replace("its matmul", "its matmul" + PROVED)]
    assert runs[0].ops == known[0].ops
    assert runs[0].ops["flashcomm::mm_reduce_scatter"] > 0


@pytest.mark.parametrize(
    ("change", "taken", "reason"),
    [
        (norm_with_another_epsilon, BLOCKS, DIFFERS),
        (one_row_that_scales, BLOCKS - 1, DIFFERS),
        (columns_that_scale_on_one_rank, BLOCKS, DIFFERS),
        (layer_that_needs_tensors, BLOCKS, "unproven on vLLM 0.99.0: TypeError"),
    ],
    ids=["norm", "row", "column", "layer"],
)
def test_a_part_that_has_changed_is_left(stock, fused, models, change, taken, reason):
    want, runs = (ranks.run(_generate, models("qwen3"), change) for ranks in (stock, fused))
    assert_same(runs, want[0])
    steps = len(want[0].steps)
    ops = {"mm_all_reduce": taken * steps, "all_reduce": (BLOCKS - taken) * steps}
    assert own_ops(runs[0], want[0]) == {name: count for name, count in ops.items() if count}
    assert runs[0].log[-1].startswith(f"flashcomm took {taken} of {BLOCKS} ")
    assert f"no FC1 or fused norm: {reason}" in runs[0].log[-1]


@pytest.mark.parametrize(("change", "taken"), [(mlp_that_sums_for_its_row, 0), (row_with_another_argument, BLOCKS)])
def test_rows_are_proved_as_the_model_calls_them(stock, fused, models, change, taken):
    want, runs = (ranks.run(_generate, models("qwen3"), change) for ranks in (stock, fused))
    assert_same(runs, want[0])
    assert runs[0].log[-1].startswith(f"flashcomm took {taken} of {BLOCKS} ")


def test_a_model_of_an_unknown_shape_is_proved_too(fused, expected, models):
    runs = fused.run(_generate, models("gpt2"))
    assert_same(runs, expected(models("gpt2")))
    assert runs[0].log[0].startswith(f"flashcomm took {BLOCKS} of {BLOCKS} ")
    assert runs[0].log[0].endswith(PROVED)


def _generate_on_this_release(model, change):
    with change():
        return generate(model)


@pytest.mark.parametrize("run", [_generate, _generate_on_this_release])
def test_a_matmul_that_has_changed_is_left(stock, fused, models, run):
    want, runs = (ranks.run(run, models("qwen3"), matmul_that_scales) for ranks in (stock, fused))
    assert_same(runs, want[0])
    assert [line.partition(":")[0] for line in runs[0].log[:-1]] == 2 * BLOCKS * ["flashcomm left a matmul"]
    assert f"; {BLOCKS} keep vLLM's matmul: results differ" in runs[0].log[-1]


def test_quantised_layers_are_left_where_the_model_would_sum_twice(fused, expected, models, tmp_path):
    model = save_w8a8(tmp_path, models("qwen3"))
    assert f"{BLOCKS} sum in the next norm" in fused.run(_generate, model)[0].log[0]
    runs = fused.run(_generate, model, layer_that_sums_what_is_not_summed)
    assert_same(runs, expected(model), tolerance=0.05)  # a last bit can round an activation to its next level
    assert runs[0].log[0].startswith(f"flashcomm took 0 of {BLOCKS} ")


def test_a_collective_that_has_changed_is_left(qwen2):
    with fresh_ranks("1") as ranks:
        run = ranks.run(_generate, qwen2, gather_in_reverse)[0]
    assert run.log[0] == f"flashcomm left all_gather: {DIFFERS}"
    assert run.log[1].startswith(f"flashcomm took {BLOCKS} of {BLOCKS} ")
    assert "flashcomm::all_gather" not in run.ops
    assert run.ops["flashcomm::all_reduce"] == len(run.steps)


def _generate_without_a_variable(model):
    start_eager(model)  # the plug-in's modules may be imported only once a worker exists
    with mock.patch("flashcomm.integrations.vllm._claim.envs", object()):
        return generate(model)


def test_vllm_still_runs_if_what_the_plug_in_reads_has_gone(plugged, expected, qwen2):
    runs = plugged.run(_generate_without_a_variable, qwen2)
    assert_same(runs, expected(qwen2))
    (line,) = runs[0].log
    assert line.startswith("flashcomm cannot attach to this vLLM: AttributeError")
    assert "VLLM_BATCH_INVARIANT" in line

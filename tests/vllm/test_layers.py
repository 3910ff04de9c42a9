"""Row-parallel layers of every kind, loaded by a real engine as part of its model, against float64."""

import functools
import itertools
import os
import types
from unittest import mock

import pytest
import torch

from engines import assert_same, collectives, fresh_ranks, generate, own_ops, plugin_log, start
from reference import Product, randn

K, N = 96, 40
FLAGS = ("reduce_results", "input_is_parallel", "skip_bias_add", "return_bias")
CASES = [dict(zip(FLAGS, values, strict=True)) for values in itertools.product([True, False], repeat=len(FLAGS))]
FUSED, SUMMED = ["flashcomm::mm_all_reduce"], ["flashcomm::all_reduce"]

_rank = types.SimpleNamespace()  # what a rank keeps between tests


def load(qwen2, make_layers, **settings):
    """Starts an engine whose model has these layers besides its own. Returns them, and the plug-in's log."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM

    class WithLayers(Qwen2ForCausalLM):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.extra = torch.nn.ModuleList(_rank.make_layers())

        def load_weights(self, weights):
            super().load_weights(weights)
            for name, parameter in self.extra.named_parameters():
                parameter.weight_loader(parameter, whole(name.rpartition(".")[2], parameter.dtype))

    _rank.make_layers = make_layers  # vLLM remembers the first class of this name
    ModelRegistry.register_model("WithLayers", WithLayers)
    with plugin_log() as log:
        llm = start(qwen2, hf_overrides={"architectures": ["WithLayers"]}, **settings)
    return llm.apply_model(lambda model: list(model.extra))[0], log


def whole(name, dtype):
    return randn(N, K, seed=1, dtype=dtype) if name == "weight" else randn(N, seed=2, dtype=dtype)


def check(layer, expected_ops, tokens=(5,)):
    dtype, share = layer.params_dtype, K // layer.tp_size
    x = randn(*tokens, K, seed=3, dtype=dtype)
    xs, ws = x.view(-1, K).split(share, 1), whole("weight", dtype).t().split(share)
    bias = None if layer.bias is None else whole("bias", dtype)
    mine = slice(layer.tp_rank, layer.tp_rank + 1)
    summed = slice(None) if layer.reduce_results else mine
    expected = Product(xs[summed], ws[summed], None if layer.skip_bias_add else bias)

    with torch.inference_mode(), collectives() as ops:
        result = layer(xs[layer.tp_rank].reshape(*tokens, share).clone() if layer.input_is_parallel else x)
    assert ops == expected_ops
    assert isinstance(result, tuple) == layer.return_bias
    y, returned = result if layer.return_bias else (result, None)
    assert y.shape == (*tokens, N)
    expected.check(y.view(-1, N))
    if layer.return_bias and layer.skip_bias_add:
        assert torch.equal(returned, bias)
    else:
        assert returned is None


def _make_layers():
    from vllm.model_executor.layers.linear import RowParallelLinear

    class Special(RowParallelLinear):
        pass

    # vLLM refuses to add a bias to a result that is not reduced.
    layers = [RowParallelLinear(K, N, bias=case["reduce_results"] or case["skip_bias_add"], **case) for case in CASES]
    _rank.named = {
        "bfloat16": RowParallelLinear(K, N, params_dtype=torch.bfloat16),
        "float16": RowParallelLinear(K, N, params_dtype=torch.float16),
        "no bias": RowParallelLinear(K, N, bias=False),
        "whole": RowParallelLinear(K, N, disable_tp=True),
        "subclass": Special(K, N),
    }
    return layers + list(_rank.named.values())


def _load_layers(qwen2):
    _rank.layers, log = load(qwen2, _make_layers)
    return log


@pytest.fixture(scope="module")
def log(fused, qwen2):
    return fused.run(_load_layers, qwen2)[0]


def test_one_line_counts_what_was_taken_and_left(log):
    assert log == [
        "flashcomm took 15 of 25 row-parallel layers, on shm; 4 sum in the next norm; FC1 from 10 tokens; "
        "3 column-parallel layers gather their input; 2 other layers use its matmul; left 8: reduce_results is off; "
        "left 1: not split across ranks; left 1: subclass Special"
    ]


def _check_flags(case):
    for tokens in [(1,), (70,), (2, 3)]:
        check(_rank.layers[CASES.index(case)], FUSED if case["reduce_results"] else [], tokens)


@pytest.mark.usefixtures("log")
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(flag for flag in FLAGS if case[flag]) or "none")
def test_flags(fused, case):
    fused.run(_check_flags, case)


def _check_named(name, ops):
    check(_rank.named[name], ops)


@pytest.mark.usefixtures("log")
@pytest.mark.parametrize(
    ("name", "ops"), [("bfloat16", FUSED), ("float16", FUSED), ("no bias", FUSED), ("whole", []), ("subclass", SUMMED)]
)
def test_kinds_of_layer(fused, name, ops):
    fused.run(_check_named, name, ops)


def _check_late_flag():
    layer = _rank.named["no bias"]
    with mock.patch.object(layer, "reduce_results", False):
        check(layer, [])


@pytest.mark.usefixtures("log")
def test_reduce_results_may_be_turned_off_after_loading(fused):
    fused.run(_check_late_flag)


def _check_with_vllms_matmul(qwen2):
    layers, _ = load(qwen2, _make_layers)
    for layer, case in zip(layers, CASES, strict=False):
        check(layer, SUMMED if case["reduce_results"] else [])


def test_flags_where_vllm_keeps_its_matmul(plugged, qwen2):
    plugged.run(_check_with_vllms_matmul, qwen2)


def _generate_with_another_norm(qwen2):
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.models import qwen2 as source

    class Doubling(RMSNorm):
        def forward(self, x, residual=None):
            return super().forward(2 * x, residual)

    with mock.patch.object(source, "RMSNorm", Doubling):
        return generate(qwen2)


def test_an_unknown_norm_runs_as_it_is(stock, sharded, qwen2):
    want, runs = (ranks.run(_generate_with_another_norm, qwen2) for ranks in (stock, sharded))
    assert_same(runs, want[0])
    assert own_ops(runs[0], want[0]) == {"all_reduce": 4 * len(want[0].steps)}
    assert "; no FC1 or fused norm: Doubling is not a known norm;" in runs[0].log[0]


def _generate_with_wrapped_layers(qwen2):
    """vLLM's offloaders store a function on each layer as the model is built. They need a device."""
    from vllm.model_executor.offloader.base import NoopOffloader

    def wrap_modules(_offloader, layers, **_):
        layers = list(layers)
        for layer in layers:
            layer.forward = functools.partial(layer.forward)
        return layers

    with mock.patch.object(NoopOffloader, "wrap_modules", wrap_modules):
        return generate(qwen2)


def test_layers_that_an_offloader_wraps_keep_their_norms(sharded, expected, qwen2):
    stock, runs = expected(qwen2), sharded.run(_generate_with_wrapped_layers, qwen2)
    assert_same(runs, stock)
    assert own_ops(runs[0], stock) == {"all_reduce": 4 * len(stock.steps)}
    assert "; no FC1 or fused norm: a layer's forward is wrapped, as for offloading;" in runs[0].log[0]


def _check_engine_obstacle(qwen2, environment, settings):
    from vllm import envs
    from vllm.model_executor.layers.linear import RowParallelLinear

    envs.disable_envs_cache()
    with mock.patch.dict(os.environ, environment):
        (layer,), log = load(qwen2, lambda: [RowParallelLinear(K, N)], **settings)
    envs.disable_envs_cache()
    check(layer, SUMMED)
    return log


@pytest.mark.parametrize(
    ("environment", "settings", "reason"),
    [
        ({"VLLM_BATCH_INVARIANT": "1"}, {}, "VLLM_BATCH_INVARIANT is set"),
        (
            {},
            {"additional_config": {"rl_config": {"enabled": True, "sleep_mode_extra_cleanup": True}}},
            "vllm-ascend replaces the process group after sleep",
        ),
    ],
    ids=["batch-invariant", "sleep"],
)
def test_settings_that_leave_every_layer(qwen2, environment, settings, reason):
    with fresh_ranks("1") as ranks:  # batch invariance replaces torch's kernels for the rest of the process
        log = ranks.run(_check_engine_obstacle, qwen2, environment, settings)[0]
    assert log == [f"flashcomm took 0 of 5 row-parallel layers; left 5: {reason}"]

"""The plug-in beside a stand-in for vllm-ascend, which claims the same name in the same way as the real one."""

import pytest
from engines import NEW_TOKENS, fresh_ranks, generate, start_eager


def _act_as_vllm_ascend():
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import linear

    class AscendUnquantizedLinearMethod(linear.UnquantizedLinearMethod):
        pass

    class MLPRowParallelOp:
        """Stands for the ops with which vllm-ascend runs some layers on groups of its own."""

        def apply(self, layer, x):
            return tensor_model_parallel_all_reduce(layer.quant_method.apply(layer, x)), None

    class AscendRowParallelLinear(linear.RowParallelLinear):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.quant_method = AscendUnquantizedLinearMethod()
            self.custom_op = MLPRowParallelOp() if "down_proj" in self.prefix else None

        def forward(self, x):
            return self.custom_op.apply(self, x) if self.custom_op else super().forward(x)

    CustomOp.register_oot(_decorated_op_cls=AscendRowParallelLinear, name="RowParallelLinear")


@pytest.mark.parametrize("first", ["vllm-ascend", "flashcomm"])
def test_either_may_load_first(stock_tokens, qwen2, first):
    with fresh_ranks("1") as ranks:
        if first == "flashcomm":
            ranks.run(start_eager, qwen2)
        ranks.run(_act_as_vllm_ascend)
        run = ranks.run(generate, qwen2, enforce_eager=True)[0]
    assert run.log == ["flashcomm took 2 of 4 row-parallel layers, on shm; left 2: vllm-ascend runs MLPRowParallelOp"]
    assert run.ops["flashcomm::mm_all_reduce"] == 2 * NEW_TOKENS
    assert run.tokens == stock_tokens

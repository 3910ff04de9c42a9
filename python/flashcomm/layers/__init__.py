from flashcomm.layers.linear import ColumnParallelLinear, RowParallelLinear
from flashcomm.layers.moe import ParallelMoE

__all__ = ["ColumnParallelLinear", "ParallelMoE", "RowParallelLinear"]

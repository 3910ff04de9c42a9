"""Layers that hold one rank's share of their weights."""

from flashcomm.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from flashcomm.layers.linear import ColumnParallelLinear, RowParallelLinear
from flashcomm.layers.merged import MergedColumnParallelLinear, QKVParallelLinear
from flashcomm.layers.moe import ParallelMoE

__all__ = [
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "ParallelLMHead",
    "ParallelMoE",
    "QKVParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
]

"""Several projections of one input as one column-parallel matmul, so that FC1 gathers the input once."""

from collections.abc import Sequence

import torch

from flashcomm._group import GroupLike, group_info
from flashcomm.config import Config
from flashcomm.layers.linear import ColumnLinear, Parts, numbered_parts
from flashcomm.layers.loadable import Device, check_sizes
from flashcomm.layers.partition import Partition, features


class MergedColumnParallelLinear(ColumnLinear):
    """Projections such as a gate and an up, each split as evenly as can be. Shard ids are 0, 1 and so on.

    The result holds this rank's features of each projection, side by side; `output_partition_sizes` counts them.

    Args:
        input_size: The number of input features.
        output_sizes: Each projection's whole number of output features.
        group: A process group or 1-D device mesh; the default is the world.
        bias: Whether the projections have biases.
        dtype, device: Those of the activations; the defaults are torch's.
        config: The default is `Config.from_env()`.
    """

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        group: GroupLike = None,
        *,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
        config: Config | None = None,
    ) -> None:
        check_sizes(input_size=input_size)
        tp = group_info(group)
        self._init_from_parts(
            input_size, numbered_parts(output_sizes, Partition.of(tp, config)), tp, bias, dtype, device, config
        )
        self.output_partition_sizes = [len(shard.rows) for shard in self._shards.values()]


class QKVParallelLinear(ColumnLinear):
    """The query, key and value projections, split by head. Shard ids are `"q"`, `"k"` and `"v"`.

    The result holds this rank's queries, keys and values, side by side. On every rank each KV head serves equally
    many query heads, as attention kernels expect. With fewer KV heads than ranks, several ranks hold copies of one.

    Args:
        hidden_size: The number of input features.
        head_size: The features of one head.
        total_num_heads: The query heads of the whole layer: at least one for each rank.
        total_num_kv_heads: The KV heads of the whole layer; by default, as many.
        group: A process group or 1-D device mesh; the default is the world.
        bias: Whether the projections have biases.
        dtype, device: Those of the activations; the defaults are torch's.
        config: The default is `Config.from_env()`.

    Attributes:
        heads, kv_heads: The numbers of this rank's heads, as ranges.
        num_heads, num_kv_heads: How many those are.
        output_partition_sizes: This rank's numbers of query, key and value features.
        query_shard_sizes: Every rank's number of query features: the `shard_sizes` of the output projection.
    """

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        group: GroupLike = None,
        *,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
        config: Config | None = None,
    ) -> None:
        total_kv = total_num_heads if total_num_kv_heads is None else total_num_kv_heads
        check_sizes(
            hidden_size=hidden_size, head_size=head_size, total_num_heads=total_num_heads, total_num_kv_heads=total_kv
        )
        tp = group_info(group)
        partition = Partition.of(tp, config)
        shares = partition.unpadded_heads(total_num_heads, total_kv)
        query = partition.split(total_num_heads * head_size, [features(share.heads, head_size) for share in shares])
        kv = partition.split(total_kv * head_size, [features(share.kv_heads, head_size) for share in shares])
        parts: Parts = {"q": query, "k": kv, "v": kv}
        self._init_from_parts(hidden_size, parts, tp, bias, dtype, device, config)
        self.heads, self.kv_heads, _ = shares[tp.rank]
        self.num_heads, self.num_kv_heads = len(self.heads), len(self.kv_heads)
        self.output_partition_sizes = [len(shard.rows) for shard in self._shards.values()]
        self.query_shard_sizes = query.sizes

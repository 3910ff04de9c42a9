"""The gated-delta layers of Qwen3.5 and Qwen3-Next, split by head along with their convolution and recurrent state."""

from typing import Any

from torch import nn

from flashcomm.hf.split_weights import Splitter
from flashcomm.hf.styles.base import CannotSplit, check_projection, other_tensors
from flashcomm.hf.styles.delta_rule import hide_from_compiler, keep_step_on_device
from flashcomm.layers.base import check_plain
from flashcomm.layers.partition import DeltaShare, features

_APART = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_BY_KEY_HEAD = ("in_proj_qkvz", "in_proj_ba")


def is_gated_delta(block: nn.Module) -> bool:
    return any(all(hasattr(block, name) for name in names) for names in (_APART, _BY_KEY_HEAD))


class GatedDelta:
    """The `in_proj_*` become one `in_proj`."""

    row = "out_proj"

    def __init__(self, block: Any, title: str) -> None:
        self.block, self.by_key_head = block, hasattr(block, "in_proj_qkvz")
        self.columns = _BY_KEY_HEAD if self.by_key_head else _APART
        projections = [*self.columns, self.row]
        for name in projections:
            check_projection(block, title, name)
        check_plain(block.conv1d, nn.Conv1d, f"{title}.conv1d")
        for name, _ in other_tensors(block, [*projections, "conv1d", "A_log", "dt_bias", "norm"]):
            raise CannotSplit(f"the plan does not say how to split {name}")
        self.description = f"split by head ({block.num_v_heads} value heads, {block.num_k_heads} key heads)"

    def apply(self, splitter: Splitter) -> None:
        block = self.block
        shares = splitter.partition.delta_heads(block.num_v_heads, block.num_k_heads)
        mine, rows_of = shares[splitter.tp.rank], self._rows_by_key_head if self.by_key_head else self._rows_apart

        merged = splitter.merge_columns(block, "in_proj", [rows_of(share) for share in shares])
        row = splitter.split_rows(block, self.row, [features(share.counted, block.head_v_dim) for share in shares])
        if not mine.counted:
            row.real_features = 0, 0
        for name in ("A_log", "dt_bias"):
            splitter.slice_parameter(block, name, [mine.value_heads])
        conv = block.conv1d
        for name, _ in list(conv.named_parameters()):
            splitter.slice_parameter(conv, name, self._channels(mine))
        block.conv_dim = conv.in_channels = conv.out_channels = conv.groups = len(conv.weight)
        block.num_k_heads, block.num_v_heads = len(mine.key_heads), len(mine.value_heads)
        block.key_dim, block.value_dim = block.num_k_heads * block.head_k_dim, block.num_v_heads * block.head_v_dim
        hide_from_compiler(block)
        keep_step_on_device(block)
        splitter.add_edges(block, "summed", gathering=merged, masks_input=True)

    def _channels(self, share: DeltaShare) -> list[range]:
        """The convolution takes all queries, then all keys, then all values."""
        block = self.block
        queries, keys = (
            [features(range(head, head + 1), block.head_k_dim, offset) for head in share.key_heads]
            for offset in (0, block.key_dim)
        )
        return [*queries, *keys, features(share.value_heads, block.head_v_dim, 2 * block.key_dim)]

    def _rows_apart(self, share: DeltaShare) -> dict[str, list[range]]:
        return {
            "in_proj_qkv": self._channels(share),
            "in_proj_z": [features(share.value_heads, self.block.head_v_dim)],
            "in_proj_b": [share.value_heads],
            "in_proj_a": [share.value_heads],
        }

    def _rows_by_key_head(self, share: DeltaShare) -> dict[str, list[range]]:
        """Qwen3-Next keeps together all that belongs to a key head: its query and key, then its values, then gates."""
        block, served = self.block, len(share.value_heads) // len(share.key_heads)
        group, query_and_key, width = block.num_v_heads // block.num_k_heads, 2 * block.head_k_dim, block.head_v_dim
        qkvz, ba = [], []
        for head, first in zip(share.key_heads, share.value_heads[::served], strict=True):
            start, own = head * (query_and_key + 2 * group * width), range(first % group, first % group + served)
            values = start + query_and_key
            qkvz += [range(start, values), features(own, width, values), features(own, width, values + group * width)]
            ba += [features(own, 1, 2 * head * group), features(own, 1, (2 * head + 1) * group)]
        return {"in_proj_qkvz": qkvz, "in_proj_ba": ba}

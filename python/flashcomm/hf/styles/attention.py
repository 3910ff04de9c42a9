"""Attention, split by head."""

import inspect
from typing import Any

from torch import Tensor, nn

from flashcomm import _ops
from flashcomm._group import GroupInfo
from flashcomm.hf.block import HeadLayout
from flashcomm.hf.mixins import mix_in
from flashcomm.hf.projections import BlockColumn
from flashcomm.hf.split_weights import Splitter, in_features, out_features
from flashcomm.hf.styles.base import CannotSplit, Role, Roles, find_row, is_norm, named_with, other_tensors
from flashcomm.layers.partition import HeadShare, features

# What blocks call their sizes.
_HEAD_SIZE = ("head_dim", "head_size")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_QKV = ("q_proj", "k_proj", "v_proj")
_KV_PROJECTIONS = ("k_proj", "v_proj", "key", "value", "k", "v", "wk", "wv")
_BY_HEAD = "query_key_value"  # by custom it holds each head's query, key and value together
_NORMS = {"q_norm": "q_proj", "k_norm": "k_proj"}


def is_attention(block: nn.Module) -> bool:
    arguments = inspect.signature(block.forward).parameters
    name = type(block).__name__.lower()
    return (
        "attention_mask" in arguments
        or "attention" in name
        or "attn" in name
        or bool(_size(block, _HEAD_SIZE + _HEADS))
    )


def _size(block: nn.Module, names: tuple[str, ...]) -> int:
    return next((value for name in names if isinstance(value := getattr(block, name, None), int)), 0)


class Attention:
    """`q_proj`, `k_proj` and `v_proj` become one `qkv_proj`; other projections keep their names."""

    def __init__(self, block: Any, title: str, roles: Roles) -> None:
        self.block, self.roles = block, roles
        split = named_with(roles, Role.COLUMN, Role.PACKED, Role.GATHERED)
        self.parameters = [name for name in split if isinstance(getattr(block, name), Tensor)]
        self.columns = [name for name in split if name not in self.parameters]
        self.row = find_row(block, title, roles, self.columns)
        self._count_heads()
        self.widths = {name: self._width(name) for name in split}
        self.wide_norms = [norm for norm, projection in _NORMS.items() if self._spans_heads(norm, projection)]
        self._check_the_rest()
        self.description = f"split by head ({self.heads} heads, {self.kv_heads} KV heads)"

    def _count_heads(self) -> None:
        block, total = self.block, in_features(getattr(self.block, self.row))
        self.value_size = _size(block, ("v_head_dim", *_HEAD_SIZE)) or total // (_size(block, _HEADS) or total + 1)
        if not self.value_size or total % self.value_size:
            raise CannotSplit("the size of its heads is unknown")
        self.heads, self.head_size = total // self.value_size, _size(block, _HEAD_SIZE) or self.value_size
        if keys := next((name for name in self.roles if name in _KV_PROJECTIONS and "v" not in name), None):
            self.kv_heads = out_features(getattr(block, keys)) // self.head_size
        elif groups := _size(block, ("num_key_value_groups",)):
            self.kv_heads = self.heads // groups
        else:
            self.kv_heads = _size(block, _KV_HEADS) or self.heads
        if not self.kv_heads or self.heads % self.kv_heads:
            raise CannotSplit(f"its {self.heads} heads do not form groups around {self.kv_heads} KV heads")

    def _width(self, name: str) -> int:
        """The features of a projection, or the entries of a parameter, that belong to one head."""
        member = getattr(self.block, name)
        size = len(member) if isinstance(member, Tensor) else out_features(member)
        heads = self.kv_heads if name in _KV_PROJECTIONS else self.heads
        if self.roles[name] is Role.PACKED:
            heads = self.heads + 2 * self.kv_heads
        elif len(self.columns) == 1 and size == (self.heads + 2 * self.kv_heads) * self.head_size and name != _BY_HEAD:
            raise CannotSplit(f"{name} holds the queries, keys and values, so its style must be packed_colwise")
        if size % heads:
            raise CannotSplit(f"the {size} features of {name} do not divide among {heads} heads")
        return size // heads

    def _spans_heads(self, norm: str, projection: str) -> bool:
        weight = getattr(getattr(self.block, norm, None), "weight", None)
        if weight is None or projection not in self.columns:
            return False
        return weight.shape == (out_features(getattr(self.block, projection)),) != (self.widths[projection],)

    def _check_the_rest(self) -> None:
        if (gathered := named_with(self.roles, Role.GATHERED)) and not self.wide_norms:
            raise CannotSplit(f"the plan needs all of {gathered[0]}'s output")
        for name in named_with(self.roles, Role.WHOLE):
            if name == "q_proj" or (name in _KV_PROJECTIONS and self.kv_heads > 1):
                raise CannotSplit(f"the plan keeps {name} whole, and with it the heads")
        for name, child in self.block.named_children():
            if is_norm(child) and name not in self.roles and not name.startswith(("q", "k", "v")):
                raise CannotSplit(f"{name} may need all the heads")
        for name, tensor in other_tensors(self.block, [*self.roles, *self.wide_norms]):
            owner = getattr(self.block, name.partition(".")[0])
            if not (is_norm(owner) and tensor.shape == (self.head_size,)):
                raise CannotSplit(f"the plan does not say how to split {name}")

    def apply(self, splitter: Splitter) -> None:
        block, tp = self.block, splitter.tp
        shares = splitter.partition.heads(self.heads, self.kv_heads)
        mine = shares[tp.rank]
        layers = self._split_columns(splitter, shares)
        row = splitter.split_rows(block, self.row, [features(share.heads, self.value_size) for share in shares])
        if mine.padded != mine.heads:
            row.real_features = mine.padding[0] * self.value_size, len(mine.heads) * self.value_size
        for name in self.parameters:
            splitter.slice_parameter(block, name, self._spans(name, mine))
        for name in self.wide_norms:
            _AcrossHeads.install(getattr(block, name), name == "k_norm", self.widths[_NORMS[name]], shares, tp)
        self._set_sizes(mine)
        if "attention_mask" in (arguments := list(inspect.signature(block.forward).parameters)) and tp.size > 1:
            place = arguments.index("attention_mask")
            mix_in(block, _OwnHeadsOfMask)._mask = place, self.heads, mine.padded.start, len(mine.padded)

        others = [getattr(block, name) for name in named_with(self.roles, Role.WHOLE)]
        sole_reader = len(layers) == 1 and all(map(is_norm, others))
        splitter.add_edges(block, "summed", gathering=layers[0] if sole_reader else None)
        block._heads = HeadLayout(mine.padding[0], tuple(len(share.heads) for share in shares))

    def _split_columns(self, splitter: Splitter, shares: list[HeadShare]) -> list[BlockColumn | None]:
        block, apart = self.block, self.columns
        merged: list[BlockColumn | None] = []
        if set(_QKV) <= set(apart) and len({in_features(getattr(block, name)) for name in _QKV}) == 1:
            width, apart = self.widths["q_proj"], [name for name in apart if name not in _QKV]
            spans = [{name: self._spans(name, share) for name in _QKV} for share in shares]
            for share, own in zip(shares, spans, strict=True):
                own["q_proj"] = [features(share.heads, width)]  # here padding heads are zeros, and cost no weights
            before, after = shares[splitter.tp.rank].padding
            merged = [splitter.merge_columns(block, "qkv_proj", spans, {"q_proj": (before * width, after * width)})]
        return merged + [splitter.split_columns(block, name, [self._spans(name, s) for s in shares]) for name in apart]

    def _spans(self, name: str, share: HeadShare) -> list[range]:
        width = self.widths[name]
        if self.roles[name] is Role.PACKED:
            starts = self.heads * width, (self.heads + self.kv_heads) * width
            return [features(share.padded, width), *(features(share.kv_heads, width, start) for start in starts)]
        return [features(share.kv_heads if name in _KV_PROJECTIONS else share.padded, width)]

    def _set_sizes(self, share: HeadShare) -> None:
        block, heads = self.block, len(share.padded)
        sizes = dict.fromkeys(_HEADS, heads) | dict.fromkeys(_KV_HEADS, len(share.kv_heads))
        for name, size in (sizes | {"num_key_value_groups": share.group_size}).items():
            if hasattr(block, name):
                setattr(block, name, size)
        if hasattr(block, "split_size"):  # where GPT-2 cuts its packed projection
            block.split_size = heads * self.head_size
        if Role.PACKED in self.roles.values() and hasattr(block, "config"):  # where Phi-3 does
            block.config = _ConfigWithSizes(block.config, sizes)


class _ConfigWithSizes:
    """The model's config as one block sees it: with this rank's head counts."""

    def __init__(self, config: Any, sizes: dict[str, int]) -> None:
        self.__dict__.update(sizes, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copying asks for these before there is a config
            raise AttributeError(name)
        return getattr(self._config, name)


class _OwnHeadsOfMask(nn.Module):
    """Mixed into an attention. Of a mask that has a slice for each head, as ALiBi's does, it takes this rank's."""

    _mask: tuple[int, int, int, int]  # its place among the arguments; all heads; this rank's first, and how many

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        place, heads, first, count = self._mask
        mask = args[place] if place < len(args) else kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1] == heads:
            if place < len(args):
                args = *args[:place], mask.narrow(1, first, count), *args[place + 1 :]
            else:
                kwargs["attention_mask"] = mask.narrow(1, first, count)
        return super().forward(*args, **kwargs)


class _AcrossHeads(nn.Module):
    """Mixed into a norm of all heads' queries or keys, as OLMo-2 has. It gathers them, and keeps this rank's."""

    _tp: GroupInfo
    _sent: tuple[int, int]  # the features that this rank contributes: the first, and how many
    _sizes: list[int]  # how many each rank contributes
    _kept: tuple[int, int]

    @staticmethod
    def install(norm: nn.Module, of_keys: bool, width: int, shares: list[HeadShare], tp: GroupInfo) -> None:
        held = shares[tp.rank].kv_heads if of_keys else shares[tp.rank].padded
        sent = [share.heads for share in shares]
        if of_keys:  # of a KV head's copies, the first is sent
            ends = [share.kv_heads.stop for share in shares]
            sent = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        own, extended = sent[tp.rank], mix_in(norm, _AcrossHeads)
        extended._tp, extended._sizes = tp, [len(heads) * width for heads in sent]
        extended._sent = (own.start - held.start) * width, len(own) * width
        extended._kept = held.start * width, len(held) * width

    def forward(self, x: Tensor) -> Tensor:
        whole = _ops.join_shards(x.narrow(-1, *self._sent), -1, self._sizes, self._tp)
        return super().forward(whole).narrow(-1, *self._kept)

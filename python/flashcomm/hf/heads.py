"""Dealing grouped heads out to ranks, whatever their counts."""

import math
from dataclasses import dataclass

from flashcomm.layers.base import span_of, split_evenly


@dataclass(frozen=True)
class HeadShare:
    """One rank's query heads, and the KV heads that they read; a neighbour may hold a copy of the first or last.

    transformers wants every KV head to serve equally many query heads. Where a rank's share starts or ends inside a
    group, it runs some of its neighbours' heads as padding, and drops their output.
    """

    heads: range
    kv_heads: range
    padding: tuple[int, int]  # the heads before and after

    @property
    def padded(self) -> range:
        return range(self.heads.start - self.padding[0], self.heads.stop + self.padding[1])

    @property
    def group_size(self) -> int:
        return len(self.padded) // len(self.kv_heads)


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Splits the query heads as evenly as can be."""
    group, sizes = heads // kv_heads, split_evenly(heads, ranks)
    return [_share(span_of(sizes, rank), group) for rank in range(ranks)]


def _share(heads: range, group: int) -> HeadShare:
    first = heads.start // group
    if not heads:  # the rank still keeps a cache, from which transformers reads the length of the sequence
        return HeadShare(heads, range(first, first + 1), (0, 1))
    served = _served(heads, group)
    return HeadShare(heads, range(first, first + len(served)), (max(served) - served[0], max(served) - served[-1]))


def _served(heads: range, group: int) -> list[int]:
    """How many of `heads` lie in each of the groups that they touch."""
    starts = range(heads.start // group * group, heads.stop, group)
    return [min(heads.stop, start + group) - max(heads.start, start) for start in starts]


@dataclass(frozen=True)
class DeltaShare:
    """One rank's gated-delta value heads, and their key heads, repeated so that each serves equally many."""

    counted: range  # the heads whose results the rank contributes
    value_heads: range  # the same; but a rank that has none runs one all the same, to keep its cache in step
    key_heads: list[int]


def deal_delta_heads(value_heads: int, key_heads: int, ranks: int) -> list[DeltaShare]:
    """Keeps each key head on one rank, if there are enough of them."""
    group = value_heads // key_heads
    sizes = (
        [n * group for n in split_evenly(key_heads, ranks)] if key_heads >= ranks else split_evenly(value_heads, ranks)
    )
    shares = []
    for rank in range(ranks):
        counted = span_of(sizes, rank)
        heads = counted or range(1)
        shares.append(
            DeltaShare(counted, heads, [head // group for head in heads[:: math.gcd(*_served(heads, group))]])
        )
    return shares


def features(heads: range, width: int, offset: int = 0) -> range:
    """The rows of a weight that belong to some heads."""
    return range(offset + heads.start * width, offset + heads.stop * width)

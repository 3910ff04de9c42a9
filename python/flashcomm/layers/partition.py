"""Who holds what: each rank's features, heads, experts and vocabulary."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flashcomm._group import GroupInfo
from flashcomm.config import Config, config_or_default

_BLOCK = 32  # the features that share a scale in a packed weight, and fill whole vectors


class Split(NamedTuple):
    """The indices of a dimension that each rank holds. Several ranks may hold copies of one."""

    total: int
    spans: Sequence[range]  # by rank
    own: range

    @property
    def sizes(self) -> list[int]:
        return [len(span) for span in self.spans]


class HeadShare(NamedTuple):
    """One rank's query heads, and the KV heads that they read; a neighbour may hold a copy of the first or last.

    Attention wants every KV head to serve equally many query heads. Where a rank's share starts or ends inside a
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


class DeltaShare(NamedTuple):
    """One rank's gated-delta value heads, and their key heads, repeated so that each serves equally many."""

    counted: range  # the heads whose results the rank contributes
    value_heads: range  # the same; but a rank that has none runs one all the same, to keep its cache in step
    key_heads: list[int]


@dataclasses.dataclass(frozen=True)
class Partition:
    """The cuts of a group, as one of its ranks sees them. Every one of them comes from `_deal`."""

    rank: int
    shares: tuple[int, ...]  # by rank

    @classmethod
    def of(cls, tp: GroupInfo, config: Config | None) -> "Partition":
        """Even, unless the config has numbers. A model's `"auto"` has become those by now."""
        shares = config_or_default(config).shares
        if not isinstance(shares, tuple):
            return cls(tp.rank, (1,) * tp.size)
        if len(shares) != tp.size:
            raise ValueError(f"shares is {shares}, but must have a number for each of the {tp.size} ranks")
        return cls(tp.rank, shares)

    @property
    def size(self) -> int:
        return len(self.shares)

    def split(self, total: int, spans: Sequence[range]) -> Split:
        return Split(total, spans, spans[self.rank])

    def features(self, total: int, shard_sizes: Sequence[int] | None = None) -> Split:
        """A projection's features, in the caller's `shard_sizes` if it gives any."""
        if shard_sizes is None:
            return self.split(total, _deal(total, self.shares, _unit(total, self.shares)))
        if len(sizes := list(shard_sizes)) != self.size or sum(sizes) != total or min(sizes) < 0:
            raise ValueError(f"shard_sizes is {sizes}, but must be {self.size} sizes that add up to {total}")
        return self.split(total, spans_of(sizes))

    def vocabulary(self, tokens: int) -> Split:
        if tokens < self.size:
            raise ValueError(f"a vocabulary of {tokens} cannot be split over {self.size} ranks")
        return self.features(tokens)

    def heads(self, heads: int, kv_heads: int) -> list[HeadShare]:
        """Every rank's heads."""
        return [_head_share(span, heads // kv_heads) for span in _deal(heads, self.shares)]

    def unpadded_heads(self, heads: int, kv_heads: int) -> list[HeadShare]:
        """The same with no padding: whole groups if there are enough, and otherwise a part of one group."""
        if heads % kv_heads:
            raise ValueError(f"total_num_heads is {heads}, but must be a multiple of total_num_kv_heads, {kv_heads}")
        if heads < self.size:
            raise ValueError(
                f"{heads} query heads cannot be split over {self.size} ranks; use a group of {heads} at most"
            )
        group = heads // kv_heads
        if kv_heads >= self.size:
            spans = _deal(heads, self.shares, group)
        else:
            sets = [self.shares[ranks.start : ranks.stop] for ranks in _deal(self.size, [1] * kv_heads)]
            spans = spans_of([len(span) for shares in sets for span in _deal(group, shares)])
        return [_head_share(span, group) for span in spans]

    def delta_heads(self, value_heads: int, key_heads: int) -> list[DeltaShare]:
        """Every rank's gated-delta heads. A key head is on one rank alone, if there are enough of them."""
        group, shares = value_heads // key_heads, []
        for counted in _deal(value_heads, self.shares, group if key_heads >= self.size else 1):
            heads = counted or range(1)
            keys = [head // group for head in heads[:: math.gcd(*_served(heads, group))]]
            shares.append(DeltaShare(counted, heads, keys))
        return shares

    def ranks_per_expert(self, ep_size: int) -> int:
        if self.size % ep_size:
            raise ValueError(f"ep_size is {ep_size}, which does not divide the group's {self.size} ranks")
        return self.size // ep_size

    def experts(self, count: int, inner: int, ep_size: int, unit: int = 1) -> tuple[range, range]:
        """This rank's experts, and its inner features of each: in whole units, if there is one for each rank."""
        ranks = self.ranks_per_expert(ep_size)
        sets = [self.shares[first : first + ranks] for first in range(0, self.size, ranks)]
        own, place = divmod(self.rank, ranks)
        unit = max(unit if inner % unit == 0 and inner >= unit * ranks else 1, _unit(inner, sets[own]))
        return _deal(count, [*map(sum, sets)])[own], _deal(inner, sets[own], unit)[place]


def _deal(total: int, shares: Sequence[int], unit: int = 1) -> list[range]:
    """`total` indices in spans of whole units, in proportion to `shares`. None is empty if there are enough."""
    units, whole, least = total // unit, sum(shares), int(total // unit >= len(shares))
    half = whole // 2 if len(set(shares)) > 1 else 0  # even cuts round down, as in saved states
    cuts = [0]
    for left, reached in zip(reversed(range(len(shares))), itertools.accumulate(shares), strict=True):
        cuts.append(min(max((reached * units + half) // whole, cuts[-1] + least), units - left * least))
    return [range(start * unit, stop * unit) for start, stop in itertools.pairwise(cuts)]


def _unit(features: int, shares: Sequence[int]) -> int:
    """Uneven shares are cut between blocks, if there are enough for that to matter little."""
    return _BLOCK if len(set(shares)) > 1 and features % _BLOCK == 0 and features >= 8 * _BLOCK * len(shares) else 1


def _head_share(heads: range, group: int) -> HeadShare:
    first = heads.start // group
    if not heads:  # the rank still keeps a cache, from which transformers reads the length of the sequence
        return HeadShare(heads, range(first, first + 1), (0, 1))
    served = _served(heads, group)
    return HeadShare(heads, range(first, first + len(served)), (max(served) - served[0], max(served) - served[-1]))


def _served(heads: range, group: int) -> list[int]:
    """How many of `heads` lie in each of the groups that they touch."""
    starts = range(heads.start // group * group, heads.stop, group)
    return [min(heads.stop, start + group) - max(heads.start, start) for start in starts]


def spans_of(sizes: Sequence[int]) -> list[range]:
    """Spans of these sizes, one after another."""
    return [range(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def features(heads: range, width: int = 1, offset: int = 0) -> range:
    """The rows of a weight that belong to some heads, which lie in it from `offset` on."""
    return range(offset + heads.start * width, offset + heads.stop * width)

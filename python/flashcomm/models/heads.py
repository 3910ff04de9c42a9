"""Dealing grouped heads out to ranks, whatever their counts."""

from dataclasses import dataclass

from flashcomm.layers.base import span_of, split_evenly


@dataclass(frozen=True)
class HeadShare:
    """One rank's query heads, and the KV heads that they read; a neighbour may hold a copy of the first or last.

    transformers wants every KV head to serve equally many query heads. Where a rank's share starts or ends inside a
    group, blank query heads fill the group up: they cost no weights, and their output is dropped.
    """

    heads: range
    kv_heads: range
    blanks_before: int
    blanks_after: int

    @property
    def group_size(self) -> int:
        return (self.blanks_before + len(self.heads) + self.blanks_after) // len(self.kv_heads)


def deal_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Splits the query heads as evenly as can be."""
    group, sizes = heads // kv_heads, split_evenly(heads, ranks)
    return [_share(span_of(sizes, rank), group) for rank in range(ranks)]


def _share(heads: range, group: int) -> HeadShare:
    first = heads.start // group
    if not heads:  # the rank still keeps a cache, from which transformers reads the length of the sequence
        return HeadShare(heads, range(first, first + 1), 0, 1)
    kv_heads = range(first, (heads.stop - 1) // group + 1)
    served = [min(heads.stop, (kv + 1) * group) - max(heads.start, kv * group) for kv in kv_heads]
    return HeadShare(heads, kv_heads, max(served) - served[0], max(served) - served[-1])


def features(heads: range, width: int, offset: int = 0) -> range:
    """The rows of a weight that belong to some heads."""
    return range(offset + heads.start * width, offset + heads.stop * width)

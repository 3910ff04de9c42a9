"""Keeps account of the tokens that the ranks hold, so that a request is fed only those that no cache has yet."""

import dataclasses
import itertools
import operator
from collections.abc import Collection, Hashable
from typing import NamedTuple

from flashcomm.hf.batching.steps import Limits, Step

_MOST_IDLE = 32  # sequences whose requests have ended
_WORTH_A_COPY, _WORTH_KEEPING = 16, 4  # tokens: in common with a new request, and beyond those
_new_number = itertools.count().__next__


@dataclasses.dataclass(eq=False)
class _Sequence:
    number: int
    tokens: list[int]
    is_long: bool  # whether its keys were rotated as those of a sequence past `Sequences.switch`


class Need(NamedTuple):
    """What the scheduler has chosen for one request."""

    request: Hashable
    tokens: list[int]  # all that are known
    end: int  # how many of them the cache must hold after this step
    wants_logits: bool


class Sequences:
    def __init__(self, limits: Limits, switch: int | None, may_reuse: bool) -> None:
        """Past `switch` tokens, the model's rotary tables change for all positions, as Phi-3's do."""
        self._limits, self._switch, self._may_reuse = limits, switch, may_reuse and limits.takes_chunks
        self._active: dict[Hashable, _Sequence] = {}
        self._idle: list[_Sequence] = []  # the longest unused first
        self.reused: dict[Hashable, int] = {}  # for each active request, the tokens that it found cached

    def plan(self, needs: list[Need], running: Collection[Hashable]) -> tuple[Step, list[int]]:
        """The step, and for each need that wants logits, its row in that step's. Those not `running` have ended."""
        for request in self._active.keys() - running:
            self._idle.append(self._active.pop(request))
            del self.reused[request]
        dropped: list[int] = []
        copied: list[tuple[int, int]] = []
        cropped: list[tuple[int, int]] = []
        for request, tokens, _, _ in needs:
            if (own := self._active.get(request)) and own.is_long != self._is_long(len(tokens)):
                dropped.append(self._active.pop(request).number)
        for request, tokens, _, _ in needs:
            if request not in self._active:
                self._active[request] = self._start(tokens, copied, cropped)
                self.reused.setdefault(request, len(self._active[request].tokens))

        fed: list[tuple[int, int, list[int]]] = []
        rows: list[int] = []
        for request, tokens, end, wants_logits in needs:
            own = self._active[request]
            can_wait = not self._limits.takes_chunks or own.is_long != self._is_long(end) or end <= len(own.tokens)
            if wants_logits or not can_wait:
                rows += [len(fed)] * wants_logits
                fed.append((own.number, len(own.tokens), new := tokens[len(own.tokens) : end]))
                own.tokens += new
        dropped += self._evict({source for _, source in copied})
        is_apart = self._switch is not None and any(self._active[need.request].is_long for need in needs)
        return Step(dropped, copied, cropped, fed, is_apart), rows

    def drop_all(self) -> Step:
        step = Step([each.number for each in (*self._active.values(), *self._idle)])
        self._active, self._idle, self.reused = {}, [], {}
        return step

    def _is_long(self, length: int) -> bool:
        return self._switch is not None and length > self._switch

    def _start(self, tokens: list[int], copied: list[tuple[int, int]], cropped: list[tuple[int, int]]) -> _Sequence:
        """Takes over the cache that has most of these tokens, or copies it if it may be of further use."""
        new = _Sequence(_new_number(), [], self._is_long(len(tokens)))
        changed = {number for number, _ in (*copied, *cropped)}
        others = [each for each in (*reversed(self._idle), *self._active.values()) if each.number not in changed]
        usable = {each: self._usable(each, tokens) for each in others if each.is_long == new.is_long}
        if not self._may_reuse or not any(usable.values()):
            return new
        source = max(usable, key=lambda each: (usable[each], -len(each.tokens)))
        kept, spare = usable[source], len(source.tokens) - usable[source]
        if source in self._idle and spare <= min(_WORTH_KEEPING, kept):
            self._idle.remove(new := source)
        elif kept >= _WORTH_A_COPY:
            copied.append((new.number, source.number))
        else:
            return new
        cropped += [(new.number, spare)] * (spare > 0)
        new.tokens = tokens[:kept]
        return new

    def _usable(self, source: _Sequence, tokens: list[int]) -> int:
        """The last token is always fed, for its logits."""
        common = len(list(itertools.takewhile(bool, map(operator.eq, source.tokens, tokens[:-1]))))
        if source.is_long and not self._is_long(common + 1):
            return 0
        return common if common == len(source.tokens) or len(source.tokens) < self._limits.croppable else 0

    def _evict(self, needed: set[int]) -> list[int]:
        total = sum(len(each.tokens) + self._limits.state for each in (*self._active.values(), *self._idle))
        dropped = []
        for each in [each for each in self._idle if each.number not in needed]:
            if total <= self._limits.tokens and len(self._idle) <= _MOST_IDLE * self._may_reuse:
                break
            self._idle.remove(each)
            dropped.append(each.number)
            total -= len(each.tokens) + self._limits.state
        return dropped

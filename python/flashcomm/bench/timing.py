"""Times variants against each other: interleaved, so that a drifting machine favours none."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_BATCH_SECONDS = 0.03


class Variant(NamedTuple):
    run: Callable[..., Any]
    # Entered around each of its turns, outside the timing.
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Timing(NamedTuple):
    """Seconds on the slowest rank: the median of the rounds, and their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
        return cls(median, low, high)


class Timer:
    def __init__(self, device: torch.device, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self._side = dist.new_group(backend="gloo")  # ranks wait here asleep, and on a route that is not under test

    def gather(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._side)
        return values

    def require(self, name: str, right: bool) -> None:
        if not all(self.gather(right)):
            raise RuntimeError(f"{name} gave a wrong result, so nothing more is timed")

    def compare(self, title: str, variants: Mapping[str, Variant]) -> dict[str, Timing]:
        """The time of one call of each."""
        repeats = {name: self._repeats(variant) for name, variant in variants.items()}
        samples = self.interleave(title, variants, lambda name, run: (self.seconds(run, repeats[name]),))
        return {name: timings[0] for name, timings in samples.items()}

    def interleave(
        self, title: str, variants: Mapping[str, Variant], measure: Callable[[str, Any], tuple[float, ...]]
    ) -> dict[str, list[Timing]]:
        """For each variant, each of the times that `measure(name, run)` returns."""
        names = list(variants)
        samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in names}
        for turn in range(self.rounds):
            _show_progress(f"{title}: round {turn + 1} of {self.rounds}", logged=turn == 0)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                dist.barrier(self._side)
                with variants[name].setting():
                    samples[name].append(measure(name, variants[name].run))
        _show_progress("")
        ranks = self.gather(samples)
        slowest = {name: torch.tensor([rank[name] for rank in ranks]).amax(0) for name in names}
        return {name: [Timing.of(column) for column in times.t().tolist()] for name, times in slowest.items()}

    def _repeats(self, variant: Variant) -> int:
        repeats = 1
        with variant.setting():
            for _ in range(3):  # a short batch overestimates, because the ranks start it at different times
                repeats = max(int(_BATCH_SECONDS / max(self.gather(self.seconds(variant.run, repeats)))), 1)
                if repeats == 1:
                    break
        return repeats

    def seconds(self, run: Callable[[], Any], repeats: int) -> float:
        run()  # lines the ranks up, and wakes the caches that the last variant emptied
        self._synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        self._synchronize()
        return (time.perf_counter() - start) / repeats

    def _synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()


def _show_progress(text: str, logged: bool = False) -> None:
    if dist.get_rank() == 0 and sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif dist.get_rank() == 0 and logged:
        print(text, file=sys.stderr, flush=True)


class TokenClock:
    """A streamer for `generate` that notes when each token arrives, and passes it on."""

    def __init__(self, inner: Any = None) -> None:
        self._inner = inner
        self._times: list[float] = []  # the first is the prompt's

    def put(self, tokens: torch.Tensor) -> None:
        count = tokens.shape[-1] if self._times and tokens.dim() > 1 else 1  # a step may accept several drafted ones
        self._times += [time.perf_counter()] * count
        if self._inner:
            self._inner.put(tokens)

    def end(self) -> None:
        if self._inner:
            self._inner.end()

    @property
    def to_first_token(self) -> float:
        return self._times[1] - self._times[0]

    @property
    def per_token(self) -> float:
        """0 if there was only one."""
        return (self._times[-1] - self._times[1]) / max(len(self._times) - 2, 1)

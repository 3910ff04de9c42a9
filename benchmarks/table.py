"""The targets of `decode.py`, `links.py` and `serve.py`, and the table that sets the measured ratios against them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flashcomm.bench.timing import Timing

FIVE_SHAPES = ("small", "1B", "MoE", "Gemma", "Qwen3.5")
LONG_CONTEXT, LONGEST_PROMPT, BATCH = 4096, 16_000, 8


class Row(NamedTuple):
    title: str
    targets: Mapping[str, float]  # by shape; another shape's ratio is only reported
    is_ceiling: bool = False


_LEVEL = dict.fromkeys(FIVE_SHAPES, 0.97)
_LEAN = dict.fromkeys(FIVE_SHAPES, 1.15)
_FOUR_BITS = {"small": 1.0, "1B": 1.15, "MoE": 1.15}
ROWS = {
    "read": Row(
        "A token's time over the bare read",
        {"small": 1.4, "1B": 1.15, "MoE": 1.25, "Gemma": 1.2, "Qwen3.5": 1.35},
        True,
    ),
    "threads": Row("Two ranks' speed over two threads': decode", _LEVEL),
    "threads-batch": Row(f"The same: {BATCH} sequences", _LEVEL),
    "threads-prefill": Row("The same: prefill", _LEVEL),
    "f16": Row("Decode speed, bf16 over llama.cpp's F16", {"small": 1.0, "1B": 1.05}),
    "q8": Row("W8A8 over its Q8_0", {"small": 1.0, "1B": 1.0}),
    "long": Row(f"bf16 over its F16, after {LONG_CONTEXT:,} tokens", {"small": 1.3}),
    "batch": Row(f"A step of {BATCH} sequences over a step of one", {s: 2.0 for s in FIVE_SHAPES if s != "MoE"}, True),
    "against": Row("Prefill speed over the other installation's", dict.fromkeys(FIVE_SHAPES, 1.0)),
    "flops": Row("Prefill's FLOP/s over the 1B's", {"Gemma": 0.75, "Qwen3.5": 0.75}),
    "q4_0": Row("Decode speed over llama.cpp's, on its Q4_0", _FOUR_BITS),
    "q4_k_m": Row("The same on its Q4_K_M", _FOUR_BITS),
    "q4_0-prefill": Row("Prefill speed over llama.cpp's, on its Q4_0", dict.fromkeys(_FOUR_BITS, 1.3)),
    "q4_k_m-prefill": Row("The same on its Q4_K_M", dict.fromkeys(_FOUR_BITS, 1.3)),
    "q4-memory": Row("A rank's peak, less its cache, over half of that", dict.fromkeys(_FOUR_BITS, 1.25), True),
    "start": Row("Seconds to its first token, less the imports", {"1B": 3.0}, True),
    "memory": Row("A rank's peak over its weights and cache", _LEAN, True),
    "memory-long": Row(f"The same at {LONGEST_PROMPT:,} tokens", _LEAN, True),
}
LINK_ROWS = {
    "int4": Row("Two hosts' speed over shared memory's: int4 decode", {"1B": 0.88, "8B": 0.93}),
    "int4-prefill": Row("The same: int4 prefill", {"1B": 0.75, "8B": 0.85}),
    "prefill": Row("The same: bf16 prefill", {"1B": 0.88, "8B": 0.92}),
    "shares": Row("One host at half speed: auto shares over even", {"1B": 1.3}),
    "fc1": Row("Prefill speed across hosts, over that with no FC1", {}),
    "drafted": Row("Checking 5 drafted tokens over a step: bf16", {"1B": 1.5}, True),
    "int4-drafted": Row("The same: int4", {"1B": 1.5}, True),
}
SERVE_ROWS = {
    "clients": Row(f"{BATCH} clients' tokens a second over one's", {"1B": 3.0}),
    "client": Row("One client's over plain generate's", {"1B": 0.9}),
}
_ALL_ROWS = ROWS | LINK_ROWS | SERVE_ROWS


class Result(NamedTuple):
    row: str
    shape: str
    ratios: Sequence[float]  # one for each round
    detail: str

    @property
    def target(self) -> float | None:
        return _ALL_ROWS[self.row].targets.get(self.shape)

    @property
    def is_met(self) -> bool | None:
        if self.target is None:
            return None
        median = Timing.of([*self.ratios]).median
        return median <= self.target if _ALL_ROWS[self.row].is_ceiling else median >= self.target

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | Timing.of([*self.ratios])._asdict() | {"target": self.target, "met": self.is_met}

    def line(self, title: str) -> str:
        median, low, high = Timing.of([*self.ratios])
        quartiles = f"{low:.2f}-{high:.2f}" if len(self.ratios) > 1 else ""
        target = f"{'<=' if _ALL_ROWS[self.row].is_ceiling else '>='} {self.target:.2f}" if self.target else ""
        verdict = {None: "", True: "met", False: "MISSED"}[self.is_met]
        return _line(title, self.shape, f"{median:.3f}", quartiles, target, verdict, self.detail)


def _line(*cells: str) -> str:
    return "{:<50}{:<8}{:>6}  {:<13}{:<9}{:<8}{}".format(*cells).rstrip()


def table(results: Sequence[Result]) -> Iterable[str]:
    yield _line("Work", "Shape", "Ratio", "Quartiles", "Target", "", "Medians")
    for key, row in _ALL_ROWS.items():
        for index, result in enumerate(result for result in results if result.row == key):
            yield result.line("" if index else row.title)

"""Measures the rows of the table for one shape. The two sides of each ratio take turns, round by round."""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import contenders
import torch
from contenders import Contender
from shapes import BYTES, SHAPES, SHORT_PROMPT, Work, config_of
from table import BATCH, LONG_CONTEXT, LONGEST_PROMPT, Result

from checkpoints import EXPECTED

# The error of the logits, over their norm, that rounding explains.
_TOLERANCES = {"bf16": 0.08, "W8A8": 0.2, "F16": 0.08, "Q8_0": 0.1, "Q4_0": 0.6, "Q4_K_M": 0.6, "int4": 0.6}
_ATTENTION = "flash", "plain"  # llama.cpp's: which is faster depends on the CPU and on the context
# The bare read's streams, and how many bytes ahead of each it prefetches.
_WAYS = list(itertools.product((1, 2, 3, 4, 6, 8, 12, 16), (0, 512, 2048)))
_TRIAL_BYTES = 1 << 29
_FINALISTS = 3


class Turn(NamedTuple):
    contender: Contender
    request: Sequence[object]


def interleave(title: str, sides: Mapping[str, Sequence[Turn]], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds, by round. A side has a turn for each of its settings, and the fastest setting counts."""
    turns = [turn for settings in sides.values() for turn in settings]
    samples: dict[Turn, list[float]] = {turn: [] for turn in turns}
    busy, elapsed = dict.fromkeys(turns, 0.0), dict.fromkeys(turns, 0.0)
    for number in range(rounds):
        for turn in turns[:: -1 if number % 2 else 1]:
            start, used = time.perf_counter(), turn.contender.cpu_seconds()
            samples[turn].append(turn.contender.seconds(*turn.request))
            busy[turn] += turn.contender.cpu_seconds() - used
            elapsed[turn] += time.perf_counter() - start
    best = {name: min(settings, key=lambda turn: statistics.median(samples[turn])) for name, settings in sides.items()}
    for name, turn in best.items():
        request, median = " ".join(map(str, turn.request)), statistics.median(samples[turn])
        cores = busy[turn] / elapsed[turn]
        print(f"{title:<18}{name:<28}{median * 1e3:9.2f} ms on {cores:.1f} cores  ({request})", flush=True)
    return {name: samples[turn] for name, turn in best.items()}


def trial_of_ways(reader: Contender, size: int) -> dict[tuple[int, int], float]:
    """The bytes a second of each way, the fastest first."""
    size, rates = min(size, _TRIAL_BYTES), dict.fromkeys(_WAYS, 0.0)
    for way in _WAYS * 3:
        rates[way] = max(rates[way], size / reader.seconds(*way, size, 1))
    return dict(sorted(rates.items(), key=lambda item: -item[1]))


def _seconds_of(*arguments: object) -> float:
    """Until Python with these arguments first prints."""
    start, command = time.perf_counter(), [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def check_logits(contender: Contender, folder: Path, kind: str) -> None:
    """Compares them with transformers'."""
    expected = torch.tensor(json.loads((folder / EXPECTED).read_text()))
    errors = (torch.tensor(contender.ask("logits")) - expected).norm(dim=-1) / expected.norm(dim=-1)
    # The median, because rounding alone may send a token to another expert.
    if not (error := float(errors.median())) <= _TOLERANCES[kind]:
        raise RuntimeError(
            f"{folder.name}: the logits of {contender.name} are {error:.1%} from transformers', "
            f"where rounding explains {_TOLERANCES[kind]:.0%}, so nothing more is timed"
        )
    print(f"{folder.name}: the logits of {contender.name} are {error:.1%} from transformers'", flush=True)


def ratio_of(row: str, shape: str, above: list[float], below: list[float], unit: str) -> Result:
    detail = f"{statistics.median(above):.1f} {unit} over {statistics.median(below):.1f}"
    return Result(row, shape, [a / b for a, b in zip(above, below, strict=True)], detail)


class Measurement:
    """It keeps two ranks in bf16 throughout, and each other contender only for the rows that need it."""

    def __init__(self, shape: str, rows: set[str], args: argparse.Namespace) -> None:
        self._shape, self._rows, self._args, self._folder = shape, rows, args, args.folder / shape
        _, self._prompt, self._steps = SHAPES[shape]
        self._work = Work.of(self._folder)
        self._decode = "decode", SHORT_PROMPT, self._steps
        self._checked: set[Contender] = set()

    def results(self) -> Iterator[Result]:
        if any(not row.startswith(("q", "start")) for row in self._rows):
            with contenders.ranks("2 ranks", self._folder, 2) as two:
                yield from self._memory(two)  # first, since a peak cannot be taken back
                with contextlib.ExitStack() as stack:
                    needs_one = self._wants("threads", "threads-batch", "threads-prefill")
                    one = stack.enter_context(contenders.ranks("2 threads", self._folder, 1)) if needs_one else None
                    yield from self._decoding(two, one)
                    yield from self._prefilling(two, one)
                yield from self._at_16_bits(two)
        yield from self._at_8_bits()
        yield from self._on_one_file("Q4_0")
        yield from self._on_one_file("Q4_K_M")
        yield from self._start()

    def _memory(self, two: Contender) -> Iterator[Result]:
        for row, prompt in {"memory": SHORT_PROMPT, "memory-long": LONGEST_PROMPT}.items():
            if not self._wants(row):
                continue
            # A layer's input, and this rank's half of what its matmuls write.
            activations = BYTES * prompt * (config_of(self._folder)["hidden_size"] + self._work.layer_outputs / 2)
            used, held = max(
                (
                    (rank["peak"] - rank["interpreter"] - activations, rank["weights"] + rank["cache"])
                    for rank in self._check(two).ask("memory", prompt, self._steps)
                ),
                key=lambda sizes: sizes[0] / sizes[1],
            )
            yield Result(row, self._shape, [used / held], f"{used / 1e6:.0f} MB over {held / 1e6:.0f}")

    def _decoding(self, two: Contender, one: Contender | None) -> Iterator[Result]:
        batch, size = ("resume", BATCH, SHORT_PROMPT, self._steps), self._work.step_bytes
        sides = {}
        if self._wants("read", "threads", "batch"):
            sides["2 ranks"] = self._warm(two, self._decode)
        if one and self._wants("threads"):
            sides["2 threads"] = self._warm(one, self._decode)
        if self._wants("threads-batch", "batch"):
            sides["2 ranks, batch"] = self._warm(two, batch)
        if one and self._wants("threads-batch"):
            sides["2 threads, batch"] = self._warm(one, batch)
        if one:
            self._check(one)  # it must not be loading during the rounds
        with contextlib.ExitStack() as stack:
            if self._wants("read"):
                reader = stack.enter_context(contenders.bare_read(self._args.folder, size))
                ways = list(trial_of_ways(reader, size))[:_FINALISTS]
                if (share := reader.huge_page_bytes() / size) < 0.9:
                    print(f"Only {share:.0%} of the bare read is from huge pages, so its row flatters flashcomm.")
                sides = {"bare read": [Turn(reader, (*way, size, max(self._steps // 3, 1))) for way in ways]} | sides
            times = interleave(f"{self._shape}, decode", sides, self._args.rounds)
        for result in self._ratio("read", times, "2 ranks", "bare read"):
            rate = size / statistics.median(times["bare read"])
            yield result._replace(detail=f"{result.detail}; {size / 1e6:.0f} MB at {rate / 1e9:.1f} GB/s")
        yield from self._ratio("threads", times, "2 threads", "2 ranks")
        yield from self._ratio("threads-batch", times, "2 threads, batch", "2 ranks, batch")
        yield from self._ratio("batch", times, "2 ranks, batch", "2 ranks")

    def _prefilling(self, two: Contender, one: Contender | None) -> Iterator[Result]:
        if not self._wants("threads-prefill", "against", "flops"):
            return
        request, yardstick = ("prefill", self._prompt), self._args.folder / "1B"
        sides = {"2 ranks": [Turn(self._check(two), request)]}
        with contextlib.ExitStack() as stack:
            if one and self._wants("threads-prefill"):
                sides["2 threads"] = [Turn(self._check(one), request)]
            if self._wants("against"):
                other = contenders.ranks("the other installation", self._folder, 2, python=self._args.against)
                sides["the other installation"] = [Turn(self._check(stack.enter_context(other)), request)]
            if self._wants("flops"):
                dense = self._check(stack.enter_context(contenders.ranks("the 1B", yardstick, 2)), shape="1B")
                sides["the 1B"] = [Turn(dense, ("prefill", SHAPES["1B"].prompt))]
            times = interleave(f"{self._shape}, prefill", sides, (self._args.rounds + 2) // 3)
        flops = self._work.prefill_flops(self._prompt)
        rate = f"; {flops / statistics.median(times['2 ranks']) / 1e9:.0f} GFLOP/s"
        for row, rival in {"threads-prefill": "2 threads", "against": "the other installation"}.items():
            yield from (each._replace(detail=each.detail + rate) for each in self._ratio(row, times, rival, "2 ranks"))
        if self._wants("flops"):
            ours = [flops / seconds / 1e9 for seconds in times["2 ranks"]]
            theirs = [Work.of(yardstick).prefill_flops(SHAPES["1B"].prompt) / each / 1e9 for each in times["the 1B"]]
            yield self._result("flops", ours, theirs, "GFLOP/s")

    def _at_16_bits(self, two: Contender) -> Iterator[Result]:
        if not self._wants("f16", "long"):
            return
        with self._llama_cpp("F16") as theirs:
            for row, request in {"f16": self._decode, "long": ("resume", 1, LONG_CONTEXT, self._steps)}.items():
                if self._wants(row):
                    sides = {"2 ranks": self._warm(two, request), "llama.cpp": self._settings(theirs, "F16", request)}
                    times = interleave(f"{self._shape}, {row}", sides, self._args.rounds)
                    yield from self._ratio(row, times, "llama.cpp", "2 ranks")

    def _at_8_bits(self) -> Iterator[Result]:
        if not self._wants("q8"):
            return
        with (
            contenders.ranks("2 ranks in W8A8", self._folder, 2, "w8a8_dynamic") as ours,
            self._llama_cpp("Q8_0") as theirs,
        ):
            sides = {"W8A8": self._warm(self._check(ours, "W8A8"), self._decode)}
            sides["Q8_0"] = self._settings(theirs, "Q8_0", self._decode)
            yield from self._ratio("q8", interleave(f"{self._shape}, q8", sides, self._args.rounds), "Q8_0", "W8A8")

    def _on_one_file(self, kind: str) -> Iterator[Result]:
        row, file, memory = kind.lower(), self._folder / f"{kind}.gguf", ["q4-memory"] * (kind == "Q4_K_M")
        if not self._wants(row, f"{row}-prefill", *memory):
            return
        with contenders.ranks(f"2 ranks on {kind}", file, 2) as ours, self._llama_cpp(kind) as theirs:
            if self._wants(*memory):
                ranks = self._check(ours, kind).ask("memory", SHORT_PROMPT, self._steps)
                used = max(rank["peak"] - rank["interpreter"] - rank["cache"] for rank in ranks)
                yield self._result("q4-memory", [used / 1e6], [file.stat().st_size / 2e6], "MB")
            self._check(ours, kind)
            if self._wants(row):
                request = "decode", SHORT_PROMPT, 3 * self._steps
                sides = {"2 ranks": self._warm(ours, request), "llama.cpp": self._settings(theirs, kind, request)}
                times = interleave(f"{self._shape}, {row}", sides, self._args.rounds)
                yield from self._ratio(row, times, "llama.cpp", "2 ranks")
            if self._wants(f"{row}-prefill"):
                prefill = "prefill", self._prompt
                turns = [Turn(self._check(theirs, kind), (*prefill, setting)) for setting in _ATTENTION]
                sides = {"2 ranks": [Turn(ours, prefill)], "llama.cpp": turns}
                times = interleave(f"{self._shape}, {row}", sides, (self._args.rounds + 2) // 3)
                yield from self._ratio(f"{row}-prefill", times, "llama.cpp", "2 ranks")

    def _start(self) -> Iterator[Result]:
        """From the command to its first token, against an interpreter that only imports the model's class."""
        if not self._wants("start"):
            return
        imports = f"from transformers import {config_of(self._folder)['architectures'][0]}; print()"
        generate = "generate", self._folder / "Q4_K_M.gguf", "--tp", "2", "--prompt", "Hello", "--max-new-tokens", "1"
        rounds = [
            (_seconds_of("-m", "flashcomm", *generate), _seconds_of("-c", imports))
            for _ in range((self._args.rounds + 2) // 3)
        ]
        command, alone = map(statistics.median, zip(*rounds, strict=True))
        yield Result("start", self._shape, [a - b for a, b in rounds], f"{command:.1f} s less {alone:.1f}")

    def _wants(self, *rows: str) -> bool:
        return not self._rows.isdisjoint(rows)

    def _llama_cpp(self, kind: str) -> Contender:
        cores = contenders.two_cores()
        return contenders.llama_cpp(f"llama.cpp's {kind}", self._args.llama_cpp, cores, self._folder, kind)

    def _settings(self, llama_cpp: Contender, kind: str, request: Sequence[object]) -> list[Turn]:
        self._check(llama_cpp, kind)
        return [turn for setting in _ATTENTION for turn in self._warm(llama_cpp, request, setting)]

    def _warm(self, contender: Contender, request: Sequence[object], *setting: str) -> list[Turn]:
        """The turn for a request that ends in its number of steps, after one step of it."""
        self._check(contender).ask(*request[:-1], 1, *setting)
        return [Turn(contender, (*request, *setting))]

    def _check(self, contender: Contender, kind: str = "bf16", shape: str | None = None) -> Contender:
        """Compares its logits with transformers', once."""
        if contender not in self._checked:
            check_logits(contender, self._args.folder / (shape or self._shape), kind)
            self._checked.add(contender)
        return contender

    def _ratio(self, row: str, times: Mapping[str, list[float]], above: str, below: str) -> Iterator[Result]:
        if self._wants(row):
            yield self._result(row, [1e3 * t for t in times[above]], [1e3 * t for t in times[below]], "ms")

    def _result(self, row: str, above: list[float], below: list[float], unit: str) -> Result:
        return ratio_of(row, self._shape, above, below, unit)

"""Prints, saves and plots a benchmark's results."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from flashcomm.bench.timing import Timing


class Report:
    """Rank 0 prints each case as it ends."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)
        _say(text)

    def add(self, section: str, case: str, timings: Mapping[str, Timing], reference: str) -> None:
        """Ratios are times over that of the variant named `reference`."""
        _say(f"\n{section}, {case}")
        _say(f"  {'':<34}{'time':>10}  spread   time over '{reference}' (below 1 is faster)")
        for name, (median, low, high) in timings.items():
            ratio = median / timings[reference].median
            _say(f"  {name:<34}{_duration(median):>10}  +-{(high - low) / 2 / median:4.0%} {ratio:9.2f}x")
            row = {"section": section, "case": case, "contender": name, "reference": reference, "ratio": ratio}
            self.rows.append(row | {"median_seconds": median, "quartiles_seconds": [low, high]})

    def save(self, path: Path, setup: Mapping[str, Any]) -> None:
        path.write_text(json.dumps({"setup": setup, "notes": self.notes, "results": self.rows}, indent=1) + "\n")

    def plot(self, path: Path) -> None:
        """A panel for each section, and in it a line for each variant."""
        from matplotlib.figure import Figure

        sections = list(dict.fromkeys(row["section"] for row in self.rows))
        styles = {
            name: f"C{i % 10}{'o^s'[i // 10 % 3]}-"
            for i, name in enumerate(dict.fromkeys(row["contender"] for row in self.rows))
        }
        across = min(len(sections), 2)
        down = math.ceil(len(sections) / across)
        figure = Figure(figsize=(7 * across, 3.6 * down), layout="constrained")
        for number, section in enumerate(sections, 1):
            rows, axes = (
                [row for row in self.rows if row["section"] == section],
                figure.add_subplot(down, across, number),
            )
            for name, style in styles.items():
                if own := [row for row in rows if row["contender"] == name]:
                    axes.plot([row["case"] for row in own], [row["ratio"] for row in own], style, label=name)
            axes.set(title=section, ylabel=f"time over {rows[0]['reference']}\n(lower is faster)")
            axes.set_yscale("log", base=2)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        figure.savefig(path, dpi=80)


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"

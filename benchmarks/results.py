"""What was measured, and the table and JSON made of it."""

import statistics
from collections.abc import Iterable
from typing import Any

import attrs


@attrs.define
class Timing:
    """One side's seconds in each round, and its peak memory."""

    seconds: list[float] = attrs.Factory(list)
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def over(self, other: "Timing") -> list[float]:
        """Round by round, because the sides share a round's input and the machine's state at the time."""
        return [own / theirs for own, theirs in zip(self.seconds, other.seconds, strict=True)]

    def __str__(self) -> str:
        time = f"{self.median:.3g} s" if self.median >= 1 else f"{self.median * 1000:.3g} ms"
        return time if self.peak_bytes is None else f"{time}, {mebibytes(self.peak_bytes)}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


@attrs.frozen
class Row:
    """A speed-up should reach its target, and a cost should stay within it. With no ratios, it did not run."""

    name: str
    baseline: str
    ratios: list[float]
    target: float | None = None
    is_cost: bool = False
    ours: str = ""
    theirs: str = ""

    @classmethod
    def speed_up(cls, name: str, baseline: str, ours: Timing, theirs: Timing, target: float | None = None) -> "Row":
        return cls(name, baseline, theirs.over(ours), target, False, str(ours), str(theirs))

    @classmethod
    def cost(cls, name: str, baseline: str, ours: Timing, theirs: Timing, target: float | None = None) -> "Row":
        return cls(name, baseline, ours.over(theirs), target, True, str(ours), str(theirs))

    @classmethod
    def not_run(cls, name: str, baseline: str, cause: object, target: float | None) -> "Row":
        return cls(name, f"{baseline} (not run: {' '.join(str(cause).split()):.100})", [], target)

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.ratios) if self.ratios else None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio is not None and (self.ratio <= self.target if self.is_cost else self.ratio >= self.target)

    @property
    def shown_ratio(self) -> str:
        if self.ratio is None:
            return "none"
        spread = f" ({min(self.ratios):.3g} to {max(self.ratios):.3g})" if len(self.ratios) > 1 else ""
        return f"{'cost' if self.is_cost else 'speed-up'} {self.ratio:.3g}{spread}"

    @property
    def record(self) -> dict[str, Any]:
        name = f"{self.name} (cost)" if self.is_cost else self.name
        return {"name": name, "baseline": self.baseline, "ratio": self.ratio, "target": self.target, "met": self.met}


def table(rows: Iterable[Row]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    lines = [["What", "Against", "lossdsl", "Baseline", "Ratio (range)", "Target", "Met"]]
    for row in rows:
        target = "" if row.target is None else f"{'≤' if row.is_cost else '≥'} {row.target:g}"
        met = {None: "", True: "yes", False: "**no**"}[row.met]
        lines.append([row.name, row.baseline, row.ours, row.theirs, row.shown_ratio, target, met])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

"""The picture that a run ends with: its reward, and each of its terms."""

import math
import re
from pathlib import Path
from typing import Any

_COLUMNS = 3


def plot_run(steps: list[dict[str, Any]], evaluations: list[dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure  # no pyplot, and so no window or global state
    from matplotlib.ticker import MaxNLocator

    def lines(records: list[dict[str, Any]], pattern: str, label: str) -> dict[str, list[tuple[int, float]]]:
        found: dict[str, list[tuple[int, float]]] = {}
        for record in records:
            for key, value in record.items():
                if value is not None and (match := re.fullmatch(pattern, key)):
                    found.setdefault(label.format(*match.groups()), []).append((record["step"], value))
        return found

    by_env = lines(steps, "envs/(.+)/reward", "{}")
    rewards = (lines(steps, "reward", "all") if len(by_env) > 1 else {}) | by_env
    panels = {"reward": rewards | lines(evaluations, "eval/(.+)/reward", "{} (eval)")}
    panels |= {f"term {term}": {term: line} for term, line in lines(steps, "terms/(.+)/value", "{}").items()}

    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    for place, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        drawn = [
            axes.plot(*zip(*line, strict=True), marker="." if len(line) < 60 else "")[0] for line in panel.values()
        ]
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if title == "reward" and panel:
            axes.legend(drawn, [label.replace("$", r"\$") for label in panel])  # a pair of $ would start maths
    figure.savefig(file, dpi=110)

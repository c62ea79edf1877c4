"""Draws history and worker CPU against steps, from the comparison's JSON file into the pictures named."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"endstop": "#0b7a5b", "pydantic-ai": "#d1495b", "openai-agents": "#30638e", "floor": "#8d8d8d"}
PANELS = {"history_bytes": ("History (MB)", 1e6), "worker_cpu": ("Worker CPU (s)", 1)}


def medians(trials: list[dict[str, Any]], contender: str, field: str) -> dict[int, float]:
    """By the steps of a single run."""
    values = defaultdict(list)
    for trial in trials:
        runs, steps = trial["load"]
        if trial["contender"] == contender and runs == 1:
            values[steps].append(trial[field])
    return {steps: median(values[steps]) for steps in sorted(values)}


def draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.7), dpi=150, layout="constrained")
    for axes, (field, (title, unit)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for name, label in results["contenders"].items():
            points = medians(results["trials"], name, field)
            steps, values = list(points), [value / unit for value in points.values()]
            style = "--" if name == "floor" else "o-"
            axes.plot(steps, values, style, color=COLOURS[name], label=label, markersize=4, clip_on=False)
            if name != "floor":
                end, place = (steps[-1], values[-1]), {"xytext": (6, -2), "textcoords": "offset points"}
                axes.annotate(f"{values[-1]:#.3g}", end, color=COLOURS[name], **place)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set(xlabel="Steps in one run, each with a 4 KB result", xticks=steps)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
    figure.axes[0].legend(frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    rcParams["svg.hashsalt"] = "endstop"  # The same figures then give the same file.
    chart = draw(json.loads(Path(sys.argv[1]).read_text()))
    for picture in sys.argv[2:]:
        chart.savefig(picture, metadata={"Date": None})

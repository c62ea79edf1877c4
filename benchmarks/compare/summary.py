"""Trials as a table, with each target beside the ratio that was reached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks.compare.contenders import ENDSTOP, FLOOR, PEERS, TITLES
from benchmarks.compare.trials import Load, Trial
from benchmarks.support.report import figure, spread, table, verdict


@dataclass(frozen=True)
class Row:
    """Endstop should be `target` times "less" or "more" than the better peer, or within that of the floor."""

    title: str
    load: Load
    value: Callable[[Trial], float]
    aim: Literal["less", "more", "floor"] | None = None
    target: float = 0


def rows(long: Load, wide: Load) -> list[Row]:
    one, many = f"one run of {long.steps} steps", f"{wide.runs} runs of {wide.steps} steps at once"
    all_steps = wide.runs * wide.steps
    return [
        Row(f"History, {one} (MB)", long, lambda t: t.history_bytes / 1e6, "less", 20),
        Row("Worker CPU, that run (s)", long, lambda t: t.worker_cpu, "less", 4),
        Row("Time a step, that run (ms)", long, lambda t: 1000 * t.seconds / long.steps, "floor", 1.5),
        Row(f"Worker CPU a step, {many} (ms)", wide, lambda t: 1000 * t.worker_cpu / all_steps, "less", 2),
        Row("Runs a second, that load", wide, lambda t: wide.runs / t.seconds, "more", 1.3),
        Row("Provider CPU a step, the one run (ms)", long, lambda t: 1000 * t.provider_cpu / long.steps),
        Row("Provider CPU a step, the many (ms)", wide, lambda t: 1000 * t.provider_cpu / all_steps),
    ]


def judge(row: Row, medians: Mapping[str, float]) -> tuple[str, str]:
    """The ratio and the target, or blanks if a contender that they need didn't run."""
    rivals = [medians[name] for name in ([FLOOR] if row.aim == "floor" else PEERS) if name in medians]
    if not (row.aim and rivals and (ours := medians.get(ENDSTOP))):
        return "", ""
    if row.aim == "floor":
        ratio = ours / rivals[0]
        return f"{figure(ratio)} times the floor", verdict(f"at most {row.target:g}", ratio <= row.target)
    ratio = min(rivals) / ours if row.aim == "less" else ours / max(rivals)
    return f"{figure(ratio)} times {row.aim}", verdict(f"{row.target:g}", ratio >= row.target)


def summarise(trials: Sequence[Trial], long: Load, wide: Load) -> str:
    names = [name for name in TITLES if any(trial.contender == name for trial in trials)]
    lines = []
    for row in rows(long, wide):
        values = {
            name: [row.value(each) for each in trials if (each.contender, each.load) == (name, row.load)]
            for name in names
        }
        medians = {name: median(each) for name, each in values.items()}
        lines.append([row.title, *map(spread, values.values()), *judge(row, medians)])
    return table(["", *(TITLES[name] for name in names), "Against the better peer", "Target"], lines)

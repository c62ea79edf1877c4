"""Trials as a table, with the ratio to the better peer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks.compare.contenders import ENDSTOP, FLOOR, PEERS, TITLES
from benchmarks.compare.trials import Load, Trial
from benchmarks.support.report import figure, spread, table


@dataclass(frozen=True)
class Row:
    """`aim` says whether "less" or "more" than the better peer is good, or that the floor is the measure."""

    title: str
    load: Load
    value: Callable[[Trial], float]
    aim: Literal["less", "more", "floor"] | None = None


def rows(long: Load, wide: Load) -> list[Row]:
    one, many = f"one run of {long.steps} rounds", f"{wide.runs} runs of {wide.steps} rounds at once"
    all_steps = wide.runs * wide.steps
    return [
        Row(f"History, {one} (MB)", long, lambda t: t.history_bytes / 1e6, "less"),
        Row("Worker CPU, that run (s)", long, lambda t: t.worker_cpu, "less"),
        Row("Time a round, that run (ms)", long, lambda t: 1000 * t.seconds / long.steps, "floor"),
        Row(f"Worker CPU a round, {many} (ms)", wide, lambda t: 1000 * t.worker_cpu / all_steps, "less"),
        Row("Runs a second, that load", wide, lambda t: wide.runs / t.seconds, "more"),
        Row("Provider CPU a round, the one run (ms)", long, lambda t: 1000 * t.provider_cpu / long.steps),
        Row("Provider CPU a round, the many (ms)", wide, lambda t: 1000 * t.provider_cpu / all_steps),
    ]


def judge(row: Row, medians: Mapping[str, float]) -> str:
    """The ratio, or a blank if a contender that it needs didn't run."""
    rivals = [medians[name] for name in ([FLOOR] if row.aim == "floor" else PEERS) if name in medians]
    if not (row.aim and rivals and (ours := medians.get(ENDSTOP))):
        return ""
    if row.aim == "floor":
        ratio = ours / rivals[0]
        return f"{figure(ratio)} times the floor"
    ratio = min(rivals) / ours if row.aim == "less" else ours / max(rivals)
    return f"{figure(ratio)} times {row.aim}"


def summarise(trials: Sequence[Trial], long: Load, wide: Load) -> str:
    names = [name for name in TITLES if any(trial.contender == name for trial in trials)]
    lines = []
    for row in rows(long, wide):
        values = {
            name: [row.value(each) for each in trials if (each.contender, each.load) == (name, row.load)]
            for name in names
        }
        medians = {name: median(each) for name, each in values.items()}
        lines.append([row.title, *map(spread, values.values()), judge(row, medians)])
    return table(["", *(TITLES[name] for name in names), "Against the better peer"], lines)

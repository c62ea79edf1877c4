"""The figures beside their targets."""

from collections.abc import Iterator
from statistics import median

from benchmarks.chat.measures import Measures
from benchmarks.support.report import spread, table

# In bare round trips.
MOST_FIRST_TEXT = {"median": 3, "p90": 4}
MOST_RESULT = 2
MOST_ACTIONS = 5
MOST_FOR_WATCHING = 1
MOST_IDLE_REQUESTS = 2
MISSED = "MISSED"


def targets(measures: Measures) -> str:
    return table(("", "measured", "which is", "at most", "target"), _rows(measures))


def actions_by_kind(measures: Measures) -> str:
    kinds = sorted({kind for counts in measures.kinds.values() for kind in counts})
    rows = [[", ".join(key), *(f"{counts[kind]:.2f}" for kind in kinds)] for key, counts in _sorted(measures.kinds)]
    return table(("actions for a message", *kinds), rows) if rows else ""


def _rows(measures: Measures) -> Iterator[list[object]]:
    figures, long = measures.figures, f"a {measures.options.reply_seconds:g} s reply"
    bare = figures.get(("bare",), [])
    for (what, *how), values in _sorted(figures):
        where, in_trips = ", ".join(how), [value / trip for value, trip in zip(values, bare, strict=False)]
        match what:
            case "bare":
                yield _row("a bare workflow's round trip", values, "ms")
            case "median" | "p90":
                yield _row(f"first text, {what}: {where}", values, "ms", MOST_FIRST_TEXT[what], in_trips, "trips")
            case "result":
                yield _row(
                    f"from the end of {long} to its result: {where}", values, "ms", MOST_RESULT, in_trips, "trips"
                )
            case "instant":
                is_ours = where != "a bare workflow"
                yield _row(f"an instant reply: {where}", values, "actions", MOST_ACTIONS if is_ours else None)
            case "unwatched":
                yield _row(f"{long}, unwatched: {where}", values, "actions")
            case "watched":
                more = [value - alone for value, alone in zip(values, figures["unwatched", where], strict=True)]
                most = MOST_FOR_WATCHING if where == "Valkey" else None
                yield _row(f"{long}, watched: {where}", values, "actions", most, more, "more")
            case "idle":
                yield _row(f"an idle stream: {where}", values, "requests a minute", MOST_IDLE_REQUESTS)


def _row(
    title: str,
    values: list[float],
    unit: str,
    most: float | None = None,
    judged: list[float] | None = None,
    judged_unit: str = "",
) -> list[object]:
    """The target `most` is for what is `judged`, if that isn't the values themselves."""
    verdict = "" if most is None else "met" if round(median(judged or values), 2) <= most else MISSED
    return [title, f"{spread(values)} {unit}", f"{spread(judged)} {judged_unit}" if judged else "", most or "", verdict]


def _sorted(by_key: dict) -> list[tuple]:
    order = ("bare", "median", "p90", "result", "instant", "unwatched", "watched", "idle")
    return sorted(by_key.items(), key=lambda item: (order.index(item[0][0]), item[0]))

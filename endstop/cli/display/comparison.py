"""Two runs side by side, and an eval's variants one under another."""

import difflib
import shlex
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich.table import Column, Table
from rich.text import Text

from endstop.cli.display.lines import cost, plural, span
from endstop.cli.display.output import brief, exact, stdout, text
from endstop.cli.display.table import print_table

if TYPE_CHECKING:
    from endstop.evals import Change, Comparison, ComparisonTotals, Report, Trial
    from endstop.runs.handles.diffing import Diff, DiffSide, Round

MOST_ROUNDS = 20
MOST_CASES = 20
# A rehearsal's place in the list: by its verdict, and then by the weightiest thing that changed.
VERDICTS = ("worse", "better", "changed")
PARTS = ("ending", "tools", "arguments", "answer")
PARTING = {
    "calls": "the model made other calls",
    "results": "the same calls got other results",
    "text": "the model wrote other words",
    "length": "only one of them went on",
}


def print_diff(found: "Diff") -> None:
    left, right, console = found.left, found.right, stdout()
    sides = [Column(text(_name(side)), ratio=1, overflow="fold") for side in (left, right)]
    table = Table("", *sides, box=None, expand=True, pad_edge=False)

    def row(name: str, shown: Callable[["DiffSide"], str]) -> None:
        cells = shown(left), shown(right)
        if any(cells):
            table.add_row(text(name, "dim"), *(text(cell, "" if cells[0] == cells[1] else "yellow") for cell in cells))

    row("agent", lambda side: f"{side.agent}  {side.model}")
    if "input" in found.setup:
        row("input", lambda side: brief(side.input, 300))
    if "steering" in found.setup:
        row("steering", lambda side: "\n".join(brief(each, 300) for each in side.steering))
    if "instructions" in found.setup:
        lines = list(difflib.ndiff(left.instructions.splitlines(), right.instructions.splitlines()))
        row("instructions", lambda side: _changed_lines(lines, "-" if side is left else "+"))
    parted = list(zip_longest(left.rounds, right.rounds))[found.parts_at - 1 :] if found.parts_at else []
    for number, pair in enumerate(parted[:MOST_ROUNDS], found.parts_at or 1):
        table.add_row(text(f"round {number}", "dim"), *map(_round, pair))
    if len(parted) > MOST_ROUNDS:
        table.add_row("", text(f"{plural(len(parted) - MOST_ROUNDS, 'more round')}: see --json", "dim"))
    row("ending", lambda side: side.ending or "still going")
    row("answer", lambda side: "" if side.answer is None else brief(exact(side.answer), 600))
    row("scores", lambda side: ", ".join(f"{name} {score:g}" for name, score in side.scores.items()))
    row(
        "tokens",
        lambda side: f"{side.usage.total_tokens:,}" + _inherited(side, f"{side.inherited_usage.total_tokens:,}"),
    )
    row(
        "cost",
        lambda side: cost(side.usage) + (_inherited(side, cost(side.inherited_usage)) if side.usage.cost_usd else ""),
    )
    row("took", lambda side: "" if side.duration_ms is None else span(side.duration_ms / 1000))
    where = f"They part in round {found.parts_at}: {PARTING[found.parts_in]}." if found.parts_in else "They don't part."
    console.print(text(where, "bold"), "", table, sep="\n")


def print_report(report: "Report", changes: Sequence["Change"]) -> None:
    for variant in report.variants:
        if variant.comparisons:
            _print_totals(variant.name, variant.comparisons)
    print_table(
        ("VARIANT", "PASSED", "95% INTERVAL", "ENDINGS", "TOKENS", "COST", "P50", "P95"),
        [
            [
                text(each.name),
                text(f"{each.pass_rate:.0%} ({sum(trial.passed for trial in each.trials)}/{len(each.trials)})", "bold"),
                text(f"{each.low:.0%} to {each.high:.0%}"),
                text(
                    ", ".join(f"{count} {ending}" for ending, count in each.endings.items())
                    + (f" ({each.cut_short} cut short)" if each.cut_short else "")
                ),
                text(f"{each.usage.total_tokens:,}"),
                text(cost(each.usage).removeprefix("cost ")),
                *(text(span(milliseconds / 1000)) for milliseconds in (each.p50_ms, each.p95_ms)),
            ]
            for each in report.variants
        ],
    )
    _list(
        "Changed",
        [
            f"{'worse ' if each.after < each.before else 'better'}  {each.case}: "
            f"{each.before:.0%} with {each.baseline}, {each.after:.0%} with {each.variant}"
            for each in changes
        ],
    )
    for variant in report.variants:
        failed = [
            f"{trial.case}: {brief(trial.why, 200)}  {trial.run_id}" for trial in variant.trials if not trial.passed
        ]
        _list(f"Not as the original with {variant.name}", _rehearsals(variant.trials))
        _list(f"Failed with {variant.name}", failed)
        short = [
            f"{trial.case}: {', '.join(f'{each.agent} at {each.limit}' for each in trial.cut_short)}  {trial.run_id}"
            for trial in variant.trials
            if trial.cut_short
        ]
        _list(f"Cut short with {variant.name} (raise max_tool_calls, and evaluate anew in another --out)", short)
    _list("Skipped", [f"{case}: {why}" for case, why in report.skipped.items()])


def _print_totals(name: str, totals: "ComparisonTotals") -> None:
    before, after = totals.usage_before, totals.usage_after
    fields = ", ".join(f"{field} in {count:,}" for field, count in totals.fields.items())
    endings = ", ".join(f"{count:,} {change}" for change, count in totals.endings.items())
    rows = {
        "other ending": f"{sum(totals.endings.values()):,}" + (f" ({endings})" if endings else ""),
        "other tools": f"{totals.tools:,}",
        "other arguments": f"{totals.arguments:,}",
        "other answer": f"{totals.answers:,}" + (f" ({fields})" if fields else ""),
        "no recorded result": f"{totals.unrecorded:,}",
        "tokens": f"{before.total_tokens:,} before, {after.total_tokens:,} now",
        "cost": f"{cost(before).removeprefix('cost ')} before, {cost(after).removeprefix('cost ')} now",
    }
    verdicts = f"{totals.worse:,} worse, {totals.better:,} better, {totals.changed:,} changed, {totals.same:,} the same"
    console = stdout()
    console.print(text(f"{name}, in {plural(totals.count, 'rehearsal')}: {verdicts}", "bold"), soft_wrap=True)
    for title, words in rows.items():
        console.print(text(f"  {title:<20}", "dim") + text(words), soft_wrap=True)
    console.print()


def _rehearsals(trials: Sequence["Trial"]) -> list[str]:
    """Each that differs from its original, with the command that shows how."""
    found = [(each, each.comparison) for each in trials if each.comparison and each.comparison.verdict != "same"]
    found.sort(key=lambda pair: (VERDICTS.index(pair[1].verdict), min(map(PARTS.index, pair[1].changed))))
    return [
        f"{compared.verdict:<7}  {trial.case}: {_what_changed(trial, compared)}\n    {_diff_command(trial, compared)}"
        for trial, compared in found
    ]


def _what_changed(trial: "Trial", compared: "Comparison") -> str:
    words = [f"{compared.ending} to {trial.ending}"] if "ending" in compared.changed else []
    dropped, added = ([call.tool for call in calls] for calls in (compared.dropped_calls, compared.added_calls))
    for title, tools in (
        ("fewer calls of", [tool for tool in dropped if dropped.count(tool) > added.count(tool)]),
        ("more calls of", [tool for tool in added if added.count(tool) > dropped.count(tool)]),
        ("other arguments for", [tool for tool in added if tool in dropped]),
        ("no recorded result for", [call.tool for call in compared.unrecorded_calls]),
        ("another", compared.fields or ["answer"] * ("answer" in compared.changed)),
    ):
        if tools:
            words.append(f"{title} {', '.join(dict.fromkeys(tools))}")
    return brief("; ".join(words), 300)


def _diff_command(trial: "Trial", compared: "Comparison") -> str:
    message = [] if compared.message_id is None else ["--message", compared.message_id]
    end_of_flags = ["--"] if compared.run.startswith("-") else []
    return shlex.join(["endstop", "diff", *message, *end_of_flags, compared.run, trial.run_id])


def _name(side: "DiffSide") -> str:
    return f"{side.run_id}, message {side.message_id}" if side.message_id else side.run_id


def _list(title: str, lines: list[str]) -> None:
    more = [f"and {len(lines) - MOST_CASES:,} more: see --json"] if len(lines) > MOST_CASES else []
    if lines:
        console = stdout()
        console.print(text(f"\n{title}", "bold"), soft_wrap=True)
        for line in (*lines[:MOST_CASES], *more):
            console.print(text(f"  {line}"), soft_wrap=True)


def _changed_lines(lines: list[str], mark: str) -> str:
    return "\n".join(brief(line, 200) for line in [line for line in lines if line.startswith(mark)][:10])


def _inherited(side: "DiffSide", amount: str) -> str:
    return f", after {amount} in the rounds that it kept" if side.inherited_usage.llm_calls else ""


def _round(shown: "Round | None") -> Text:
    if not shown:
        return Text()
    lines = [
        text(f"{call.tool} {brief(exact(call.arguments), 200)}")
        + text(f"\n  {call.status}: {brief(call.result, 120)}", "dim")
        for call in shown.calls
    ]
    return Text("\n").join(lines) if lines else text(brief(shown.text, 300))

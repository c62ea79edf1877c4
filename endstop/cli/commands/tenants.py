"""Looking across runs: `usage` and `inbox`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import BLANK, Line, awaited, in_full, moment, plural, print_lines, standing, unread
from endstop.cli.display.output import note, print_json, stdout, text
from endstop.cli.display.table import print_table
from endstop.records.usage import Usage

if TYPE_CHECKING:
    from endstop.runs.handles.inbox import InboxItem

COLUMNS = ("RUNS", "FAILED", "MODEL CALLS", "TOKENS IN", "TOKENS OUT", "COST")


async def usage(
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="A label's name, or agent, ending, day or hour.")
    ] = None,
    agent: options.OnlyAgent = None,
    label: options.OnlyLabels = None,
    since: options.Since = None,
    until: options.Until = None,
    as_json: options.Json = False,
) -> None:
    """Add up what runs have spent. A sub-agent counts once."""
    wanted = options.filters(agent, label, since, until)
    rows = await (await connect()).usage(by=by, **wanted)
    if as_json:
        for row in rows:
            print_json(row)
        return
    if not rows:
        note("There are no such runs.", "dim")
        return
    lines = [(row.group or ("(none)" if by else "all"), row.runs, _failed(row.endings)) for row in rows]
    total = sum((row.usage for row in rows), Usage())
    table = [_cells(*line, row.usage) for line, row in zip(lines, rows, strict=True)]
    if len(rows) > 1:
        table.append(_cells("(total)", sum(line[1] for line in lines), sum(line[2] for line in lines), total))
    print_table(((by or "").upper(), *COLUMNS), table)
    if by and [row.group for row in rows] == [None]:
        note(f"No run has a value for {by!r}. Give a label's name, or agent, ending, day or hour.", "dim")
    if total.unpriced_calls:
        note(f"The cost leaves out {plural(total.unpriced_calls, 'model call')} with no known price.", "dim")
    if unknown := sum(row.unknown for row in rows):
        note(f"This leaves out {plural(unknown, 'run')} with no usage to read: just begun, or encrypted.", "dim")


async def inbox(
    agent: options.OnlyAgent = None, label: options.OnlyLabels = None, as_json: options.Json = False
) -> None:
    """List all that awaits a person, oldest first."""
    labels = options.read_labels(label)
    items = [item async for item in (await connect()).pending(agent=agent, labels=labels)]
    for item in sorted(items, key=lambda item: item.asked_at.timestamp() if item.asked_at else 0):
        if as_json:
            print_json(item)
        else:
            print_lines(stdout(), _item(item))
    if not items and not as_json:
        note("There are no items.", "dim")


def _failed(endings: dict[str, int]) -> int:
    return sum(count for ending, count in endings.items() if ending not in ("success", "cancelled"))


def _cells(group: str, runs: int, failed: int, usage: Usage) -> tuple[Text, ...]:
    counts = (runs, failed, usage.llm_calls, usage.input_tokens, usage.output_tokens)
    cost = "unknown" if usage.cost_usd is None and usage.llm_calls else f"${usage.cost_usd or 0:,.4f}"
    return text(group), *(text(f"{count:,}") for count in counts), text(cost)


def _item(item: "InboxItem") -> list[Line]:
    facts = [item.run_agent, options.written(item.labels), f"since {moment(item.asked_at)}" if item.asked_at else ""]
    facts.append("paused" if item.is_paused else "")
    command = shlex.join(["endstop", "answer" if item.kind == "question" else "approve", item.run_id, item.id])
    body = [text(awaited(item), "yellow"), *in_full(item), *unread(item), *standing(item)]
    if not item.decision:
        body.append(text(f"{command} TEXT" if item.kind == "question" else command, "dim"))
    head = text(item.run_id, "bold") + text("  " + "  ".join(filter(None, facts)), "dim")
    return [Line(Text(), head), *(Line(Text("  "), line) for line in body), BLANK]

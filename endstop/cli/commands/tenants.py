"""Looking across runs: `usage` and `inbox`."""

import shlex
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import BLANK, Line, awaited, in_full, moment, plural, print_lines, standing, unread
from endstop.cli.display.output import note, print_json, stdout, text
from endstop.cli.display.spreadsheet import print_csv
from endstop.cli.display.table import print_table
from endstop.exceptions import ConfigError
from endstop.records.usage import Usage

if TYPE_CHECKING:
    from endstop.runs.billing.groups import UsageRow
    from endstop.runs.handles.inbox import InboxItem

COLUMNS = ("RUNS", "FAILED", "MODEL CALLS", "TOKENS IN", "TOKENS OUT", "COST")
GROUPINGS = "name, or agent, model, ending, day or hour."


async def usage(
    by: Annotated[str | None, typer.Option(metavar="NAME", help=f"A label's {GROUPINGS}")] = None,
    agent: options.OnlyAgent = None,
    label: options.OnlyLabels = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="From then: 2h, 30d or 2026-12-01.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before then.")] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """Add up what was spent. Each model call counts once, at its own time."""
    if as_json and as_csv:
        raise ConfigError("Give either --json or --csv.")
    wanted = options.filters(agent, label, since, until)
    rows = await (await connect()).usage(by=by, **wanted)
    total = sum((row.usage for row in rows), Usage())
    if as_json:
        for row in rows:
            print_json(row)
        return
    if as_csv:
        head = (by or "group", "runs", "sub_runs", "failed", *Usage.model_fields, "is_partial")
        print_csv([head, *map(_csv_cells, rows)])
    elif rows:
        _print_usage(by, rows, total)
    if not rows:
        note("There are no such runs.", "dim")
    if by and [row.group for row in rows] == [None]:
        note(f"No run has a value for {by!r}. Give a label's {GROUPINGS}", "dim")
    if total.estimated_calls:
        note(f"The provider didn't count {plural(total.estimated_calls, 'model call')}, so those are estimated.", "dim")
    if total.unpriced_calls:
        note(f"The cost leaves out {plural(total.unpriced_calls, 'model call')} with no known price.", "dim")
    if any(row.is_partial for row in rows):
        note(
            "More may have been spent, by runs that can't be read, that the database has yet to take in, or that "
            "another database keeps: see `endstop doctor`. With no database, that includes those which reach outside "
            "the period or are past Temporal's retention."
        )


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


def _print_usage(by: str | None, rows: "list[UsageRow]", total: Usage) -> None:
    lines = [(row.group or ("(none)" if by else "all"), row.runs, _failed(row.endings), row.is_partial) for row in rows]
    table = [_cells(*line, row.usage) for line, row in zip(lines, rows, strict=True)]
    if len(rows) > 1:
        _, runs, failed, partial = zip(*lines, strict=True)
        table.append(_cells("(total)", sum(runs), sum(failed), any(partial), total))
    print_table(((by or "").upper(), *COLUMNS), table)


def _cells(group: str, runs: int, failed: int, is_partial: bool, usage: Usage) -> tuple[Text, ...]:
    counts = (runs, failed, usage.llm_calls, usage.input_tokens, usage.output_tokens)
    bound = "at least " if is_partial or usage.unpriced_calls else "about " if usage.estimated_calls else ""
    is_unknown = usage.cost_usd is None and (is_partial or usage.unpriced_calls)
    cost = "unknown" if is_unknown else f"{bound}${usage.cost_usd or 0:,.4f}"
    return text(group), *(text(f"{count:,}") for count in counts), text(cost)


def _csv_cells(row: "UsageRow") -> tuple[object, ...]:
    cost = None if row.usage.cost_usd is None else Decimal(f"{row.usage.cost_usd:.6f}")
    amounts = dict(row.usage) | {"cost_usd": cost}
    return row.group, row.runs, row.sub_runs, _failed(row.endings), *amounts.values(), int(row.is_partial)


def _item(item: "InboxItem") -> list[Line]:
    facts = [item.run_agent, options.written(item.labels), f"since {moment(item.asked_at)}" if item.asked_at else ""]
    facts.append("paused" if item.is_paused else "")
    command = shlex.join(["endstop", "answer" if item.kind == "question" else "approve", item.run_id, item.id])
    body = [text(awaited(item), "yellow"), *in_full(item), *unread(item), *standing(item)]
    if not item.decision:
        body.append(text(f"{command} TEXT" if item.kind == "question" else command, "dim"))
    head = text(item.run_id, "bold") + text("  " + "  ".join(filter(None, facts)), "dim")
    return [Line(Text(), head), *(Line(Text("  "), line) for line in body), BLANK]

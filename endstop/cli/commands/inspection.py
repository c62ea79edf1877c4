"""Looking at runs as they stand: `list` and `show`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, assert_never, cast, get_args

import typer
from rich.text import Text

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.effects import effect_lines
from endstop.cli.display.lines import (
    BLANK,
    Line,
    answer,
    awaited,
    in_full,
    moment,
    print_lines,
    ran_by_provider,
    reasoned,
    sources,
    span,
    spent,
    standing,
    unread,
    waited,
)
from endstop.cli.display.live import EventPrinter
from endstop.cli.display.output import note, print_json, stdout, text
from endstop.cli.display.table import print_table
from endstop.records.messages import Message, ToolResult, Turn, UserMessage
from endstop.records.result import AgentResult, Pending, RunState, RunStatus

if TYPE_CHECKING:
    from endstop.runs.finding.summaries import RunSummary

COLUMNS = ("ID", "AGENT", "STATE", "STARTED", "TOOK", "COST", "LABELS")


async def list_(
    agent: options.OnlyAgent = None,
    state: Annotated[str | None, typer.Option(metavar="NAME", help=f"One of: {', '.join(get_args(RunState))}.")] = None,
    ending: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this ending: success, or an error's category.")
    ] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only failed runs, and conversations with a failed turn.")
    ] = False,
    turn_ending: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only conversations with a turn that ended so.")
    ] = None,
    id_prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Only runs whose ids begin with this.")] = None,
    label: options.OnlyLabels = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="The most to list, or 0 for all.")] = 50,
    as_json: options.Json = False,
) -> None:
    """List runs: the open ones, and then the latest to end."""
    from endstop.runs.finding.filters import Filter

    search: dict[str, Any] = {"id_prefix": id_prefix, "failed": failed, "turn_ending": turn_ending}
    Filter(state=state, ending=ending, **search)  # A mistake is told before any server is started.
    wanted = options.filters(agent, label, since, until) | search
    client = await connect()
    shown: list[RunSummary] = []
    count, is_cut = 0, False
    async for run in client.list(state=cast(RunState, state), ending=ending, **wanted):
        if is_cut := 0 < limit < (count := count + 1):
            break
        if as_json:
            print_json(run)
        else:
            shown.append(run)
    if shown:
        width = len(COLUMNS) - (not any(run.labels for run in shown))
        print_table(COLUMNS[:width], [_row(run)[:width] for run in shown])
    if not all(run.is_readable for run in shown):
        note("Some of these runs are encrypted. To read them, pass --codec or set ENDSTOP_CODEC.", "dim")
    if is_cut:
        note(f"These are the newest {limit}. Pass --limit 0 for all.", "dim")
    if not count and not as_json:
        note("There are no such runs." if state or ending or any(wanted.values()) else "There are no runs.", "dim")


async def show(
    id: options.RunId,
    transcript: Annotated[
        bool, typer.Option("--transcript", help="The conversation, whole, in place of the journal.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Print a run's journal, its effects, its status, and what it awaits."""
    from endstop.cli.pollers import absence

    client = await connect()
    run, console = client.get(id), stdout()
    status = await run.status()
    pending = await run.pending() if status.awaiting else []
    result = await run.result() if status.state == "ended" else None
    effects, labels = await run.effects(), (await run.summary()).labels
    if as_json:
        shown: dict[str, Any] = {"status": status, "pending": pending, "result": result, "effects": effects}
        shown["labels"] = labels
        if transcript:
            shown["transcript"] = await run.transcript()
        else:
            shown["events"] = [event async for event in run.events(follow=False)]
        print_json(shown)
        return
    if transcript:
        for message in await run.transcript():
            print_lines(console, _message(message))
    else:
        print_event = EventPrinter(id, console)
        async for event in run.events(follow=False):
            print_event(event)
    if effects:
        lines = effect_lines(effects, id, is_working=status.state not in ("ended", "idle"))
        print_lines(console, [BLANK, Line(Text(), text("Effects", "bold")), *lines])
    # Last, where it is still on the screen after a long journal.
    print_lines(console, [BLANK, *_standing(status, labels, pending, result)])
    if not result and (notice := await absence(client, id)):
        note(notice)


def _row(run: "RunSummary") -> tuple[Text, ...]:
    started = moment(run.started_at)
    took = span((run.ended_at - run.started_at).total_seconds()) if run.ended_at else ""
    cost = f"${run.usage.cost_usd:.4f}" if run.usage and run.usage.cost_usd is not None else ""
    agent = run.agent or ("" if run.is_readable else "(encrypted)")
    rest = (started, took, cost, options.written(run.labels))
    state = _state(run.state, run.ending)
    if run.failed_turns:
        state = Text.assemble(state, text(f", {run.failed_turns} failed turn{'s' * (run.failed_turns > 1)}", "red"))
    return text(run.id), text(agent), state, *map(text, rest)


def _state(state: RunState, ending: str | None) -> Text:
    if ending:
        return text(ending, "green" if ending == "success" else "red")
    return text(state, {"running": "blue", "idle": "dim"}.get(state, "yellow"))


def _standing(
    status: RunStatus, labels: dict[str, str], pending: list[Pending], result: AgentResult[Any] | None
) -> Iterator[Line]:
    def field(name: str, body: Text) -> Line:
        return Line(text(f"{name:9}", "dim"), body)

    yield field("run", text(status.id))
    yield field("agent", text(f"{status.agent}  {status.model}"))
    if labels:
        yield field("labels", text(options.written(labels)))
    yield field("state", _state(status.state, status.ending))
    if status.state == "idle":
        yield field("waiting", text("for the conversation's next message"))
    elif status.budget:
        yield field("step", text(f"{status.step} of at most {status.budget.max_llm_calls}"))
    yield field("spent", text(spent(status.usage)))
    if status.waiting_for and status.retry_at:
        yield field(
            "waiting", text(f"until {status.retry_at.astimezone():%H:%M:%S} for {status.waiting_for}", "yellow")
        )
    elif status.waiting_for:
        yield field("waiting", text(f"for {status.waiting_for}", "yellow"))
    yield from (field("waiting", text(waited(wait), "yellow")) for wait in status.waits)
    for item in pending:
        yield field("awaiting", text(awaited(item), "yellow"))
        yield from (Line(Text(" " * 11), line) for line in (*in_full(item), *unread(item), *standing(item)))
    if result and result.error:
        yield field("error", text(result.error.message))
    elif result:
        yield from (BLANK, *answer(result), *sources(result.citations))


def _message(message: Message) -> Iterator[Line]:
    match message:
        case UserMessage():
            title, parts = f"user ({message.origin})", [message.text]
        case Turn():
            calls = [f"{call.id}: {call.name} {call.arguments}" for call in message.calls]
            title, parts = "assistant", [message.text, *calls]
        case ToolResult():
            title, parts = f"{message.tool} ({message.call_id})", [message.text]
        case _:
            assert_never(message)
    yield Line(Text(), text(title, "bold cyan"))
    if isinstance(message, Turn) and message.reasoning.strip():
        yield reasoned(message.reasoning)
    yield from ran_by_provider(message.provider_calls if isinstance(message, Turn) else ())
    yield from (Line(Text("  "), text(part)) for part in parts if part)
    yield from sources(message.citations if isinstance(message, Turn) else ())

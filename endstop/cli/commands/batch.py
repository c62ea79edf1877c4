"""`endstop batch`: one agent over a file of inputs, or a folder of pictures and documents."""

import asyncio
import signal
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich import progress

from endstop import interrupts
from endstop.agent.config import AgentConfig
from endstop.cli.connection import connect
from endstop.cli.display.lines import cost, plural, span
from endstop.cli.display.output import brief, note, print_json, say, stderr, stdout_reserved
from endstop.cli.display.waiting import WaitingNotes
from endstop.cli.loading import load_agent
from endstop.cli.options import Json, Labels, Priority, TaskQueue, given, read_labels, read_object
from endstop.cli.run_flags import Context
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, ServerError
from endstop.tools.base import check_name

if TYPE_CHECKING:
    from endstop.batch import Receipt
    from endstop.client import Client

# With no run ending for this many seconds, the command looks whether any worker is there.
PATIENCE = 5.0


async def batch(
    agent: Annotated[
        str,
        typer.Argument(
            metavar="AGENT", help="A name that workers serve, or FILE_OR_MODULE[:NAME] to serve it from here."
        ),
    ],
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="JSON Lines, CSV or plain lines, or a folder of pictures and documents."),
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="FILE", help="The results, as JSON Lines. It resumes from them."),
    ],
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Runs at work at once. By default 20.")
    ] = None,
    context: Context = None,
    format: Annotated[
        Literal["jsonl", "csv", "lines"] | None,
        typer.Option(help="By default FILE's suffix or content tells."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of FILE, if it isn't UTF-8.")] = None,
    ignore_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One that is no field of the input_schema. Repeatable.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Go on from where each failed row ended, and replace that row.")
    ] = False,
    retry_cut_short: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Go on with each row that was cut short, with N tool calls.")
    ] = None,
    label: Labels = None,
    priority: Priority = None,
    task_queue: TaskQueue = None,
    json: Json = False,
) -> Status:
    """Run an agent on every input of a file or a folder. After an interruption, the same command goes on."""
    from endstop.batch import read_items, run_batch

    with suppress(OSError):
        if out.samefile(file):
            raise ConfigError(f"--out names the input file, {file}. Give the results a file of their own.")
    shared, labels = read_object(context, "--context") or {}, read_labels(label)

    with stdout_reserved():
        config = _agent(agent, task_queue)
        items = read_items(file, format=format, encoding=encoding, agent=config, ignore_columns=ignore_column or ())
        items = [replace(item, context={**item.context, **shared}) for item in items]
        own_worker = isinstance(config, AgentConfig)
        client = await connect(task_queue)
        with Meter() as meter:
            options = given(
                concurrency=concurrency,
                own_worker=own_worker,
                retry_failed=retry_failed,
                retry_cut_short=retry_cut_short,
                on_progress=meter.show,
                labels=labels,
                priority=priority,
            )
            running = asyncio.create_task(run_batch(client, config, items, out=out, **options))
            watching = None if own_worker else asyncio.create_task(_warn_of_no_worker(meter, client))
            finished = await _wait(running, own_worker)
            if watching:
                watching.cancel()

    if (receipt := meter.receipt) and json:
        print_json(receipt)
    elif receipt:
        say(_written(receipt, out))
    if receipt and receipt.cut_short:
        note(
            f"max_tool_calls cut {plural(receipt.cut_short, 'row')} short, so answers may be incomplete. "
            "To go on with N tool calls for each, run the same command with --retry-cut-short N."
        )
    if not finished or not receipt:
        return Status.INTERRUPTED
    return Status.OK if set(receipt.endings) == {"success"} and not receipt.skipped else Status.FAILED


def _agent(reference: str, task_queue: str | None) -> AgentConfig[Any] | str:
    """No agent's name has a dot, a colon or a slash."""
    if not set(reference) & set(".:/\\"):
        return check_name(reference, "An agent")
    if task_queue:
        raise ConfigError(f"With {reference} the batch brings its own worker. Drop --task-queue, or give a name.")
    return load_agent(reference)


async def _wait(running: "asyncio.Task[Receipt]", own_worker: bool) -> bool:
    """False if Ctrl-C or SIGTERM came first. A second one ends the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    running.add_done_callback(lambda _: stop.set())
    with interrupts.handled(lambda *_: loop.call_soon_threadsafe(stop.set)):
        await stop.wait()
        interrupts.handle(signal.SIG_DFL)
        if running.cancel():
            fate = "wait for the next time, once their steps end" if own_worker else "go on"
            note(f"Stopping. Open runs {fate}. Run the same command again to finish the batch.")
        with suppress(asyncio.CancelledError):
            await running
        return not running.cancelled()


class Meter:
    """A bar on a terminal. Elsewhere, a line for each tenth of the batch."""

    def __init__(self) -> None:
        self.receipt: Receipt | None = None
        self._waiting = WaitingNotes()
        self._is_live = (console := stderr()).is_interactive
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
        )

    def __enter__(self) -> "Meter":
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def show(self, receipt: "Receipt") -> None:
        before, self.receipt = self.receipt, receipt
        done, total = receipt.total - receipt.unfinished, receipt.total
        failed = sum(receipt.endings.values()) - receipt.endings.get("success", 0)
        summary = f"{failed:,} failed, {cost(receipt.usage)}"
        if receipt.cut_short:
            summary = f"{receipt.cut_short:,} cut short, {summary}"
        if receipt.waiting:
            summary = f"{len(receipt.waiting):,} waiting, {summary}"
        self._waiting.show(receipt)
        for reason in islice(receipt.skipped.values(), len(before.skipped) if before else 0, None):
            note(f"Skipped: {reason}")
        if before is None:
            self._task = self._bar.add_task(summary, total=total, completed=done)
            if done:
                note(f"Resuming: {done:,} of {total:,} are done already.", "dim")
        elif self._is_live:
            self._bar.update(self._task, completed=done, description=summary)
        elif done * 10 // total > (total - before.unfinished) * 10 // total:
            note(f"{done:,}/{total:,}: {summary}", "")


async def _warn_of_no_worker(meter: Meter, client: "Client") -> None:
    from temporalio.service import RPCError

    from endstop.cli.pollers import recent_pollers

    while True:
        before = meter.receipt
        await asyncio.sleep(PATIENCE)
        with suppress(ServerError, RPCError):
            if before and meter.receipt is before and not await recent_pollers(client, client.task_queue):
                note(f"No worker is polling the task queue {client.task_queue!r}. Start one: endstop worker FILE")
                return


def _written(receipt: "Receipt", out: Path) -> str:
    usage = receipt.usage
    lines = {ending: f"{count:,}" for ending, count in receipt.endings.items()}
    if receipt.cut_short:
        lines["cut short"] = f"{receipt.cut_short:,} of those"
    if receipt.skipped:
        lines["skipped"] = f"{len(receipt.skipped):,}: {brief(', '.join(receipt.skipped), 200)}"
    for name, score in receipt.scores.items():
        low = f"{score.below_half:,} of {score.count:,} under 0.5"
        lines[f"score {name}"] = f"mean {score.mean:.3g}, lowest {score.lowest:.3g}, {low}"
    lines["unfinished"] = f"{receipt.unfinished:,}"
    scope = ", by the finished runs" if receipt.unfinished else ""
    lines["tokens"] = f"{usage.input_tokens:,} in, {usage.output_tokens:,} out{scope}"
    lines["cost"] = cost(usage).removeprefix("cost ") + scope
    if receipt.p50_ms is not None and receipt.p95_ms is not None:
        lines["duration"] = f"p50 {span(receipt.p50_ms / 1000)}, p95 {span(receipt.p95_ms / 1000)}"
    lines["results"] = str(out)
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in lines.items())

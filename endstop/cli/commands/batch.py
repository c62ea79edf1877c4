"""`endstop batch`: one agent over a file of inputs, or a folder of images and PDFs."""

import asyncio
import signal
from collections.abc import AsyncIterator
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
from endstop.cli.display.lines import cost, span
from endstop.cli.display.output import brief, note, print_json, say, stderr, stdout_reserved
from endstop.cli.loading import load_agent
from endstop.cli.options import Json, Labels, Priority, TaskQueue, given, read_labels, read_object
from endstop.cli.run_flags import Context
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, ServerError
from endstop.records.result import RunState
from endstop.tools.base import check_name

if TYPE_CHECKING:
    from endstop.batch import Receipt
    from endstop.client import Client

# With no run ending for this many seconds, the command says what it may be waiting for.
PATIENCE = 5.0
COMMANDS: dict[RunState, str] = {"needs_approval": "approve", "needs_input": "answer"}


async def batch(
    agent: Annotated[
        str,
        typer.Argument(
            metavar="AGENT", help="A name that workers serve, or FILE_OR_MODULE[:NAME] to serve it from here."
        ),
    ],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="JSON Lines, CSV or plain lines, or a folder of images and PDFs.")
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="FILE", help="The results, as JSON Lines. It resumes from them."),
    ],
    concurrency: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs at once. By default 20.")] = None,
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
                on_progress=meter.show,
                labels=labels,
                priority=priority,
            )
            running = asyncio.create_task(run_batch(client, config, items, out=out, **options))
            watching = asyncio.create_task(_explain_stalls(meter, client, own_worker))
            finished = await _wait(running, own_worker)
            watching.cancel()

    if (receipt := meter.receipt) and json:
        print_json(receipt)
    elif receipt:
        say(_written(receipt, out))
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
        for reason in islice(receipt.skipped.values(), len(before.skipped) if before else 0, None):
            note(f"Skipped: {reason}")
        if before is None:
            self._task = self._bar.add_task(summary, total=total, completed=done)
            if done:
                note(f"Resuming: {done:,} of {total:,} are done already.", "dim")
        elif self._is_live:
            self._bar.update(self._task, completed=done, description=summary)
        elif done * 10 // total > (done - 1) * 10 // total:
            note(f"{done:,}/{total:,}: {summary}", "")


async def _explain_stalls(meter: Meter, client: "Client", own_worker: bool) -> None:
    """While no run ends, look for a reason that the user can act on, and say each one once."""
    from temporalio.service import RPCError

    said: set[str] = set()
    while True:
        before = meter.receipt
        await asyncio.sleep(PATIENCE)
        if not before or meter.receipt is not before:
            continue
        with suppress(ServerError, RPCError):
            async for reason in _reasons(client, before.batch, own_worker):
                if reason not in said:
                    said.add(reason)
                    note(reason)


async def _reasons(client: "Client", batch: str, own_worker: bool) -> AsyncIterator[str]:
    from endstop.cli.pollers import recent_pollers

    if not own_worker and not await recent_pollers(client, client.task_queue):
        yield f"No worker is polling the task queue {client.task_queue!r}. Start one: endstop worker FILE"
    for state, command in COMMANDS.items():
        async for run in client.list(state=state):
            if run.id.startswith(batch):
                yield f"Run {run.id} waits for a person. See `endstop {command} --help`."


def _written(receipt: "Receipt", out: Path) -> str:
    usage = receipt.usage
    lines = {ending: f"{count:,}" for ending, count in receipt.endings.items()}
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

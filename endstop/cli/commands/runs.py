"""Starting a run on a worker, and waiting for it: `start`, `result` and `watch`."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endstop.cli import options
from endstop.cli.connection import connect, reuse
from endstop.cli.display.lines import BLANK, answer, closing, heading, indented, print_lines, sources, waited
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import note, print_json, say, stderr, stdout, text
from endstop.cli.display.result import print_result, status_of
from endstop.cli.run_flags import with_run_flags
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, EndstopError
from endstop.records.events import MessageReceived, TurnEnded

if TYPE_CHECKING:
    from endstop.runs.handles.handle import RunHandle

# The events that a terminal is shown from before it began to watch.
RECENT = 300


@with_run_flags
async def start(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The name of an agent that a worker serves.")],
    input: options.Input = None,
    file: options.Files = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The same id twice is one run.")] = None,
    after: options.After = None,
    *,
    run_options: dict[str, Any],
    task_queue: options.TaskQueue = None,
    as_json: options.Json = False,
) -> None:
    """Start a run on a worker, and print its id."""
    from endstop.cli.pollers import absence

    if agent.endswith(".py"):
        raise ConfigError(f"AGENT is an agent's name. To run a file, use: endstop run --agent {agent} INPUT")
    task = options.read_parts(input, file, "INPUT")
    client = await connect(task_queue)
    reused = await reuse(client, id)
    run = await client.start(agent, task, id=id, after=after, **run_options)
    if reused:
        note(reused)
    if as_json:
        print_json(await run.status())
    else:
        say(run.id)
    if notice := await absence(client, run.id):
        note(notice)


async def result(id: options.RunId, as_json: options.Json = False) -> Status:
    """Wait for a run to end, and print its result."""
    from endstop.cli.pollers import lookout

    client = await connect()
    run = client.get(id)
    explaining = asyncio.create_task(_explain_wait(run))
    try:
        async with lookout(client, id, note):
            ended = await run.result()
    finally:
        explaining.cancel()
    if not as_json:
        print_lines(stderr(), closing(ended.error, ended.usage))
        for warning in ended.warnings:
            note(warning)
    return print_result(ended, as_json=as_json)


async def _explain_wait(run: "RunHandle[Any]") -> None:
    """Say why there is no result yet, if it may be days away."""
    from endstop.cli.pollers import FIRST_LOOK

    await asyncio.sleep(FIRST_LOOK)
    with suppress(EndstopError):  # The wait for the result reports it.
        if (status := await run.status()).state == "ended":
            return
        if status.state == "idle" or isinstance(await anext(run.events(follow=False), None), MessageReceived):
            note(
                "This is an open conversation, which has a result only once it is closed. "
                f"`endstop show {run.id}` has its answers so far."
            )
        if status.awaiting:
            note(f"The run awaits a person. `endstop show {run.id}` says for what.")
        for wait in status.waits:
            note(f"{waited(wait)}.")


async def watch(
    id: options.RunId,
    cursor: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show only the events after this cursor.")
    ] = None,
    as_json: options.Json = False,
) -> Status:
    """Follow a run until it ends. Ctrl-C stops the watching, and not the run."""
    from endstop.cli.pollers import lookout

    client = await connect()
    run, console = client.get(id), stdout()
    if as_json:
        async with lookout(client, id, note):
            async for event in run.events(cursor or 0):
                print_json(event)
        return status_of(await run.result())
    status = await run.status() if console.is_interactive else None
    if cursor is None:
        cursor = max(0, status.cursor - RECENT) if status else 0
    display, is_answered = LiveDisplay(console, id, status if cursor else None), False
    async with display, lookout(client, id, display.notice if console.is_interactive else note):
        if status and cursor:
            gap = indented(text(f"… `endstop show {id}` has the earlier events.", "dim"))
            display.add(heading(status.agent, status.model, id), BLANK, gap)
        async for event in run.events(cursor):
            display.take(event)
            is_answered |= isinstance(event, TurnEnded)
    ended = await run.result()
    if not is_answered and (lines := [*answer(ended), *sources(ended.citations)]):
        print_lines(console, [BLANK, *lines])
    return status_of(ended)

"""Starting a run on a worker, and waiting for it: `start`, `result` and `watch`."""

from typing import Annotated

import typer

from endstop.cli import options
from endstop.cli.connection import connect, reuse
from endstop.cli.display.lines import BLANK, closing, heading, indented, print_lines
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import note, print_json, say, stderr, stdout, text
from endstop.cli.display.result import answer, print_result, status_of
from endstop.cli.status import Status
from endstop.exceptions import ConfigError

# The events that a terminal is shown from before it began to watch.
RECENT = 300


async def start(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The name of an agent that a worker serves.")],
    input: options.Input = None,
    file: options.Files = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The same id twice is one run.")] = None,
    context: options.Context = None,
    after: options.After = None,
    allowed_tools: options.AllowedTools = None,
    task_queue: options.TaskQueue = None,
    as_json: options.Json = False,
) -> None:
    """Start a run on a worker, and print its id."""
    from endstop.cli.pollers import absence

    if agent.endswith(".py"):
        raise ConfigError(f"AGENT is an agent's name. To run a file, use: endstop run --agent {agent} INPUT")
    task, given = options.read_parts(input, file, "INPUT"), options.run_options(id, context, allowed_tools, after)
    client = await connect(task_queue)
    reused = await reuse(client, id)
    run = await client.start(agent, task, **given)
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
    async with lookout(client, id, note):
        ended = await run.result()
    if not as_json:
        print_lines(stderr(), closing(ended.error, ended.usage))
        for warning in ended.warnings:
            note(warning)
    return print_result(ended, as_json=as_json)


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
    display = LiveDisplay(console, id, status if cursor else None)
    async with display, lookout(client, id, display.notice if console.is_interactive else note):
        if status and cursor:
            gap = indented(text(f"… `endstop show {id}` has the earlier events.", "dim"))
            display.add(heading(status.agent, status.model, id), BLANK, gap)
        async for event in run.events(cursor):
            display.take(event)
    ended = await run.result()
    if lines := list(answer(ended)):
        print_lines(console, [BLANK, *lines])
    return status_of(ended)

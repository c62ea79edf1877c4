"""`endstop schedule`: runs on a timetable."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.text import Text

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import moment
from endstop.cli.display.output import note, print_json, say, text
from endstop.cli.display.table import print_table
from endstop.cli.run_flags import with_run_flags
from endstop.exceptions import ConfigError

if TYPE_CHECKING:
    from endstop.runs.starting.schedules import ScheduleHandle, ScheduleSummary

COLUMNS = ("ID", "AGENT", "WHEN", "NEXT", "LAST RUN")

ScheduleId = Annotated[str, typer.Argument(metavar="ID", help="The schedule's id.")]


@with_run_flags
async def create(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The name of an agent that a worker serves.")],
    id: Annotated[str, typer.Option("--id", metavar="ID", help="With a known id, that schedule is changed.")],
    input: options.Input = None,
    cron: Annotated[str | None, typer.Option(metavar="LINE", help="Five fields, such as '0 3 * * *'.")] = None,
    every: Annotated[float | None, options.duration_option("In place of --cron, such as 2h.")] = None,
    timezone: Annotated[str, typer.Option(metavar="NAME", help="For --cron, such as Europe/Paris.")] = "UTC",
    overlap: Annotated[
        Literal["skip", "queue", "allow", "cancel"], typer.Option(help="What to do if the last run is still going.")
    ] = "skip",
    file: options.Files = None,
    *,
    run_options: dict[str, Any],
    task_queue: options.TaskQueue = None,
    as_json: options.Json = False,
) -> None:
    """Create a schedule, or change one."""
    from endstop.cli.pollers import recent_pollers
    from endstop.runs.starting.schedules import timetable

    if agent.endswith(".py"):
        raise ConfigError(f"AGENT is an agent's name. Serve the file with: endstop worker {agent}")
    if (cron is None) == (every is None):
        raise ConfigError("Give either --cron, as in --cron '0 3 * * *', or --every, as in --every 2h.")
    timetable(cron, every, timezone, overlap)  # Bad input is refused before a server is started for it.
    task = options.read_parts(input, file, "INPUT")
    client = await connect(task_queue)
    schedule = await client.schedule(
        agent, task, id=id, cron=cron, every=every, timezone=timezone, overlap=overlap, **run_options
    )
    summary = await schedule.describe()
    if as_json:
        print_json(summary)
    else:
        say(f"Scheduled {id}: {summary.when}. {_outlook(summary)}")
    if not await recent_pollers(client, client.task_queue):
        note(f"No worker is polling the task queue {client.task_queue!r}, so its runs will wait for one.")


async def list_(as_json: options.Json = False) -> None:
    """List the schedules."""
    found = sorted([each async for each in (await connect()).schedules()], key=lambda each: each.id)
    if as_json:
        for summary in found:
            print_json(summary)
    elif found:
        print_table(COLUMNS, [_row(summary) for summary in found])
    else:
        note("There are no schedules.", "dim")


async def pause(id: ScheduleId, as_json: options.Json = False) -> None:
    """Start no more runs. One that has begun goes on."""
    await _control(id, lambda schedule: schedule.pause(), lambda _: f"Paused {id}.", as_json)


async def resume(id: ScheduleId, as_json: options.Json = False) -> None:
    """Start runs again. The times that have passed are not made up for."""
    await _control(id, lambda schedule: schedule.resume(), lambda now: f"Resumed {id}. {_outlook(now)}", as_json)


async def trigger(id: ScheduleId, as_json: options.Json = False) -> None:
    """Start a run now, under the schedule's rule for overlap."""
    outcome = f"Triggered {id}, under its rule for overlap. `endstop schedule list` shows its last run."
    await _control(id, lambda schedule: schedule.trigger(), lambda _: outcome, as_json)


async def delete(id: ScheduleId, as_json: options.Json = False) -> None:
    """Remove a schedule. Its runs stay, and one that has begun goes on."""
    await (await connect()).get_schedule(id).delete()
    if as_json:
        print_json({"deleted": id})
    else:
        say(f"Deleted {id}.")


async def _control(
    id: str,
    send: Callable[["ScheduleHandle"], Awaitable[None]],
    outcome: Callable[["ScheduleSummary"], str],
    as_json: bool,
) -> None:
    await send(schedule := (await connect()).get_schedule(id))
    summary = await schedule.describe()
    if as_json:
        print_json(summary)
    else:
        say(outcome(summary))


def _outlook(summary: "ScheduleSummary") -> str:
    if summary.paused:
        return "It is paused."
    return f"The next run is at {_when(summary.next_at)}." if summary.next_at else "No such time will come."


def _row(summary: "ScheduleSummary") -> tuple[Text, ...]:
    upcoming = text("paused", "yellow") if summary.paused else text(_when(summary.next_at) if summary.next_at else "")
    return text(summary.id), text(summary.agent), text(summary.when), upcoming, text("".join(summary.runs[-1:]))


def _when(time: datetime) -> str:
    """In this machine's zone, which may not be the schedule's."""
    return f"{moment(time)} {time.astimezone():%Z}"

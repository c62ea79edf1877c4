"""The list of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from endstop.cli.commands import (
    again,
    api,
    batch,
    chat,
    controls,
    deletion,
    doctor,
    evals,
    inspection,
    notifications,
    quotas,
    run,
    runs,
    schedule,
    serve,
    tenants,
    upkeep,
)
from endstop.cli.display.output import say
from endstop.cli.exits import guarded

app = typer.Typer(
    help="LLM agents as durable Temporal workflows. Every run that starts, ends.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _add(panel: str, *commands: Callable[..., Any]) -> None:
    for command in commands:
        name = command.__name__.strip("_").replace("_", "-")
        app.command(name, rich_help_panel=panel)(guarded(command))


def _add_group(name: str, help: str, *commands: Callable[..., Any], panel: str = "Operate") -> None:
    group = typer.Typer(help=help, no_args_is_help=True)
    for command in commands:
        group.command(command.__name__.strip("_"))(guarded(command))
    app.add_typer(group, name=name, rich_help_panel=panel)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"endstop {version('endstop')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""


_add("Run", run.run, chat.chat, runs.start, runs.result, batch.batch)
_add("Look", inspection.list_, inspection.show, runs.watch, tenants.inbox, tenants.usage)
_add("Control", controls.steer, controls.pause, controls.resume, controls.cancel)
_add("Control", controls.approve, controls.deny, controls.answer, controls.deliver)
_add("Second chances", again.undo, again.retry, again.fork, again.diff, evals.eval_, again.export)
_add("Operate", serve.worker, serve.model_worker, api.serve, api.dev, doctor.doctor, deletion.delete)
_add("Operate", deletion.expire, upkeep.reencrypt)
_add_group("schedule", "Start runs on a timetable.", *schedule.COMMANDS, panel="Run")
_add_group("quota", "Limit what tenants may spend, on all workers.", *quotas.COMMANDS)
_add_group("notifications", "List failed notifications, and send them again.", *notifications.COMMANDS)
_add_group("server", "Stop the local server.", upkeep.stop)
_add_group("database", "Move the database to another server or namespace.", upkeep.adopt)
_add_group("artifacts", "Expire old artifacts.", upkeep.expire)

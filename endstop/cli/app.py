"""The list of commands."""

from collections.abc import Callable
from typing import Any

import typer

from endstop.cli import serve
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


_add("Operate", serve.worker, serve.model_worker, serve.dev)

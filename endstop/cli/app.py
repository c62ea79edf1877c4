"""The `endstop` command as Typer has it. Only the command that is asked for is imported and built."""

from collections import UserDict
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from endstop.cli.contents import ENTRIES, SECTIONS, Entry


class _BuiltOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        if isinstance(entry := self.data[name], Entry):
            self.data[name] = _build(name, entry)
        return self.data[name]


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _BuiltOnUse(ENTRIES)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """The list is plain text, since importing Rich would take as long as all the rest.

        Typer expects this to print, as it does with Rich, and shows nothing else when the command has no arguments.
        """
        page = ctx.make_formatter()
        self.format_usage(ctx, page)
        self.format_help_text(ctx, page)
        sections = {"Options": [each.get_help_record(ctx) for each in self.get_params(ctx)]}
        width = max(map(len, ENTRIES))
        for title, entries in SECTIONS.items():
            sections[title] = [(name.ljust(width), entry.summary) for name, entry in entries.items()]
        for title, rows in sections.items():
            with page.section(title):
                page.write_dl(rows)
        typer.echo(page.getvalue(), nl=False)


app = typer.Typer(
    cls=_Commands,
    help="LLM agents as durable Temporal workflows. Every run that starts, ends.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _build(name: str, entry: Entry) -> object:
    from endstop.cli.exits import guarded

    functions = vars(import_module(f"endstop.cli.commands.{entry.module}"))

    def function_of(command: str) -> Callable[..., None]:
        """One that is named like a built-in, such as `list_`, ends in an underscore."""
        own_name = command.replace("-", "_")
        return guarded(functions.get(f"{own_name}_") or functions[own_name])

    parent = typer.Typer()
    if entry.members:
        parent.add_typer(group := typer.Typer(help=entry.summary, no_args_is_help=True), name=name)
        for member in entry.members:
            group.command(member)(function_of(member))
    else:
        parent.command(name)(function_of(name))
    return typer.main.get_group(parent).commands[name]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"endstop {version('endstop')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""

"""The arguments that several commands share, and how their values are read."""

import getpass
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from endstop.exceptions import ConfigError
from endstop.files.content import joined
from endstop.files.file import File
from endstop.records.limits import PROMPT_LIMIT

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


def duration(given: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", str(given).strip())):
        raise typer.BadParameter("Give seconds, or a number and a unit, as in 90s, 5m, 2h or 30d.")
    return float(found[1]) * SECONDS[found[2]]


def duration_option(help: str, **more: Any) -> Any:
    return typer.Option(parser=duration, metavar="DURATION", help=help, **more)


RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Input = Annotated[
    str | None,
    typer.Argument(metavar="INPUT", help="The task, or - to read it from stdin. For an input_schema, a JSON object."),
]
Files = Annotated[
    list[str] | None, typer.Option("--file", metavar="PATH", help="An image or a PDF to go with the text. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print nothing but JSON on stdout.")]
TaskQueue = Annotated[str | None, typer.Option(metavar="NAME", help="By default ENDSTOP_TASK_QUEUE, else endstop.")]
Context = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="Trusted data for tools and policies: a JSON object, or @FILE."),
]
After = Annotated[
    str | None, typer.Option(metavar="ID", help="Go on from this ended run's transcript. Its context isn't carried.")
]
AllowedTools = Annotated[str | None, typer.Option(metavar="A,B", help="The only tools that the run may use, by name.")]
Artifacts = Annotated[
    str | None,
    typer.Option(metavar="PLACE", help="A folder or s3://bucket/prefix. By default ENDSTOP_ARTIFACTS."),
]


def read_text(given: str) -> str:
    """`given`, or all of stdin if it is a dash."""
    if given != "-":
        return given
    return _decoded(sys.stdin.buffer.read(PROMPT_LIMIT + 1) if sys.stdin else b"")


def read_line() -> str | None:
    """The next line of stdin, or None at its end."""
    data = sys.stdin.buffer.readline(PROMPT_LIMIT + 1) if sys.stdin else b""
    return _decoded(data).strip() if data else None


def _decoded(data: bytes) -> str:
    if len(data) > PROMPT_LIMIT:
        raise ConfigError(f"The text on stdin is longer than {PROMPT_LIMIT:,} bytes. Shorten it.")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"The text on stdin isn't UTF-8: byte {error.start + 1} is invalid.") from None


def read_parts(text: str | None, paths: list[str] | None, argument: str) -> list[str | File]:
    """The text and then the files, which have been checked."""
    if text is None and not paths:
        raise ConfigError(f"Missing argument {argument!r}. Give it, or --file, or both.")
    files = [File(path) for path in paths or ()]
    joined(files).refs()
    words = read_text(text or "")
    return [words, *files] if words.strip() or not files else [*files]


def read_json(given: str, flag: str) -> Any:
    """JSON, written out or as @FILE."""
    try:
        source = Path(given[1:]).read_text("utf-8-sig") if given.startswith("@") else given
        return from_json(source.encode(), allow_inf_nan=False)
    except OSError as error:
        raise ConfigError(f"{flag} names {given[1:]!r}, which can't be read: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{flag} isn't valid JSON: {error}.") from None


def read_object(given: str | None, flag: str) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(value := read_json(given, flag), dict):
        raise ConfigError(f'{flag} must be a JSON object, such as {{"name": "value"}}.')
    return value


def run_options(id: str | None, context: str | None, allowed_tools: str | None, after: str | None) -> dict[str, Any]:
    """The flags of `run` and `start` as the arguments of `Client.start`."""
    return {
        "id": id,
        "context": read_object(context, "--context"),
        "allowed_tools": None if allowed_tools is None else allowed_tools.replace(",", " ").split(),
        "after": after,
    }


def user() -> str:
    """Who is recorded as having made a decision."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name. The client's identity stands in.
        return ""


def given(**options: Any) -> dict[str, Any]:
    """The flags that were set. The rest keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}

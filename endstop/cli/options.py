"""The arguments that several commands share, and how their values are read."""

import getpass
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from endstop.exceptions import ConfigError
from endstop.files.content import joined
from endstop.files.file import File
from endstop.records.labels import check_labels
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
    list[str] | None, typer.Option("--file", metavar="PATH", help="A picture or a document for the model. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print nothing but JSON on stdout.")]
TaskQueue = Annotated[str | None, typer.Option(metavar="NAME", help="By default ENDSTOP_TASK_QUEUE, else endstop.")]
After = Annotated[
    str | None, typer.Option(metavar="ID", help="Go on from this ended run's transcript. Its context isn't carried.")
]
Artifacts = Annotated[
    str | None,
    typer.Option(metavar="PLACE", help="A folder or s3://bucket/prefix. By default ENDSTOP_ARTIFACTS."),
]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="To find and count runs by. Repeatable.")
]
Priority = Annotated[
    int | None, typer.Option(min=1, max=5, metavar="N", help="From 1, which goes first in a busy queue, to 5.")
]
OnlyAgent = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Only this agent's runs.")]
OnlyLabels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="Only runs with this label. Repeatable.")
]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only runs started since: 2h, 30d, 2026-12-01 or an ISO time.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Only runs started before this.")]


def read_labels(given: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, equals, value in (each.partition("=") for each in given or ()):
        if not equals:
            raise ConfigError(f"--label takes NAME=VALUE, as in tenant=acme, not {name!r:.80}.")
        if re.search(r",\s*[A-Za-z][\w.-]*=", value):
            raise ConfigError("--label takes one NAME=VALUE. Repeat the flag for each label.")
        if labels.setdefault(name, value) != value:
            raise ConfigError(f"--label gives {name!r} two values, and a run has only one.")
    return check_labels(labels)


def written(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


def read_time(given: str | None, flag: str) -> datetime | None:
    """So long ago, or a date or a time. With no zone, it is local."""
    if given is None:
        return None
    try:
        if given.endswith(("s", "m", "h", "d")):
            return datetime.now(UTC) - timedelta(seconds=duration(given))
        return datetime.fromisoformat(given).astimezone()
    except (ValueError, OverflowError, typer.BadParameter):
        raise ConfigError(
            f"{flag} takes a time ago, as in 2h or 30d, or a date, as in 2026-12-01: not {given!r:.80}."
        ) from None


def filters(agent: str | None, labels: list[str] | None, since: str | None, until: str | None) -> dict[str, Any]:
    """The flags of `list` and `usage` as the arguments of `Client.list`."""
    times = {"since": read_time(since, "--since"), "until": read_time(until, "--until")}
    return {"agent": agent, "labels": read_labels(labels), **times}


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


def user() -> str:
    """Who is recorded as having made a decision."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name. The client's identity stands in.
        return ""


def given(**options: Any) -> dict[str, Any]:
    """The flags that were set. The rest keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}

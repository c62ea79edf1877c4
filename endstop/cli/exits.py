"""How a command ends: its exit status, and an error as one message with no traceback."""

import asyncio
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, NoReturn

import typer

from endstop.cli.display.output import stderr, text
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, DatabaseError, EndstopError, ServerError
from endstop.records.data import clean

SHOW_CURSOR = b"\x1b[?25h\n"

Codec = Annotated[
    str | None, typer.Option(metavar="MODULE:OBJECT", help="The codec of encrypted runs. By default ENDSTOP_CODEC.")
]


def guarded(command: Callable[..., Any]) -> Callable[..., None]:
    """`command` as Typer calls it. It may be async, and may return its `Status`. It gains the flag `--codec`."""

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        try:
            status = _status(command, arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for stream in (sys.stdout, sys.stderr):  # Python would complain as it flushes them on exit.
                os.dup2(nowhere, stream.fileno())
            status = Status.PIPE_CLOSED
        raise typer.Exit(int(status))

    signature = inspect.signature(command)
    codec = inspect.Parameter("codec", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Codec)
    vars(call)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), codec])
    call.__annotations__ = {**command.__annotations__, "codec": Codec}
    return call


def leave_at_once(*_: object) -> NoReturn:
    """For a signal handler. It works even if a tool blocks the event loop."""
    with suppress(OSError):
        os.write(2, SHOW_CURSOR if sys.stderr.isatty() else b"\n")
    os._exit(Status.INTERRUPTED)


def _status(command: Callable[..., Any], arguments: dict[str, Any]) -> int:
    try:
        _check_encoding(arguments)
        with _using_codec(arguments.pop("codec")):
            status = command(**arguments)
            return (asyncio.run(status) if inspect.iscoroutine(status) else status) or Status.OK
    except EndstopError as error:
        stderr().print(text("Error: ", "bold red") + text(str(error)), soft_wrap=True)
        return Status.NO_SERVER if isinstance(error, ServerError | DatabaseError) else Status.MISUSE
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except (BrokenPipeError, typer.Exit, typer.Abort, typer.TyperException):
        raise
    except Exception:  # Python's own status would be 1, which a script reads as a run's typed error.
        stderr().print(text(traceback.format_exc().rstrip()), soft_wrap=True)
        return Status.CRASHED


@contextmanager
def _using_codec(reference: str | None) -> Iterator[None]:
    """By the variable, so that it also holds for any client that the user's own code connects."""
    if reference is None:
        yield
        return
    before, os.environ["ENDSTOP_CODEC"] = os.environ.get("ENDSTOP_CODEC"), reference
    try:
        yield
    finally:
        if before is None:
            del os.environ["ENDSTOP_CODEC"]
        else:
            os.environ["ENDSTOP_CODEC"] = before


def _check_encoding(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, str) and clean(value) != value:
            raise ConfigError(f"The {name.replace('_', ' ')} has bytes that aren't UTF-8.")

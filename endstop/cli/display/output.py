"""All that the CLI prints goes through here, so that no model or tool can drive the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import IO, TextIO, cast

from pydantic_core import to_json
from rich.console import Console
from rich.text import Text

# Controls other than tab and newline, what reorders or hides text, and halves of surrogate pairs.
UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e007f]"
)


class _Console(Console):
    def __init__(self, stream: TextIO, *, is_fixed: bool = False) -> None:
        super().__init__(
            file=stream if is_fixed else None,
            stderr=stream is sys.stderr,
            # FORCE_COLOR asks for colours in a log, and not for ten frames a second.
            force_interactive=None if stream.isatty() else False,
            markup=False,
            emoji=False,
            highlight=False,
        )

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1.


def stdout() -> Console:
    return _Console(sys.stdout)


def stderr() -> Console:
    return _Console(sys.stderr)


def safe(words: str) -> str:
    """`words` with every unsafe character written as its JSON escape. JSON keeps its meaning."""
    return UNSAFE.sub(lambda found: _escape(found[0]), words.replace("\r\n", "\n"))


def text(words: str, style: str = "") -> Text:
    """`words` for Rich, which reads no markup in a `Text`."""
    return Text.assemble((safe(words), style))


def brief(words: str, most: int) -> str:
    """The start of `words`, on one line."""
    flat = " ".join(words[: 8 * most].split())
    return flat if len(flat) <= most and len(words) <= 8 * most else f"{flat[: most - 1]}…"


def exact(value: object) -> str:
    """`value` as JSON in which nothing is invisible, for a person who has to decide on it."""
    written = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else _escape(each) for each in written)


def say(words: str) -> None:
    """A line of a command's output."""
    print(safe(words), flush=True)


def note(words: str, style: str = "yellow") -> None:
    """A remark on the side, which a script doesn't capture."""
    stderr().print(text(words, style), soft_wrap=True)


def print_json(value: object, stream: IO[str] | None = None) -> None:
    """One line, in UTF-8 whatever the locale."""
    (out := cast(TextIO, stream or sys.stdout)).flush()
    out.buffer.write(safe(to_json(value, inf_nan_mode="null").decode()).encode() + b"\n")
    out.buffer.flush()


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send what the user's code and its subprocesses print to stderr, since stdout is for the result."""
    real, kept = sys.stdout, os.dup(1)
    real.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        try:
            real.flush()
        finally:
            os.dup2(kept, 1)
            os.close(kept)


@contextmanager
def private_stdout() -> Iterator[Console]:
    """As `stdout_reserved`, for a command that prints results while the user's code runs. This console has stdout."""
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors) as kept, stdout_reserved():
        yield _Console(kept, is_fixed=True)


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]

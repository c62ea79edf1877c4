"""An item's input, part by part. A `Path` in it is a file that is read only when its run starts."""

import json
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.files.content import as_parts, joined
from endstop.files.file import File, hash_of
from endstop.records.data import Data, added, clean
from endstop.threads import Threads
from endstop.tools.values import as_data

# The user's files may be on a drive that hangs.
READING = Threads("endstop-batch-files", most=8)


class PastRun(Data):
    """In place of an input: the run or the conversation's turn to rehearse, from one of its steps.

    With a `uid` it is that very run, and no later one of the same id. If that has gone, the item is skipped.
    """

    run: str
    step: int
    message_id: str | None = added(None)
    uid: str | None = added(None)


def has_paths(input: object) -> bool:
    return any(isinstance(part, Path) for part in as_parts(input))


def objects(input: object) -> list[object]:
    return [part for part in as_parts(input) if not isinstance(part, str | Path | File)]


def unread(input: object) -> list[object]:
    """With a stand-in for each path, so that the rest can be checked."""
    return [File(data=b"?", name=part.name) if isinstance(part, Path) else part for part in as_parts(input)]


def loaded(input: object) -> object:
    """With a `File` for each path, or a `ConfigError`. This blocks."""
    return [_read(part) if isinstance(part, Path) else part for part in as_parts(input)] if has_paths(input) else input


def check_files(input: object) -> None:
    joined([part for part in as_parts(input) if isinstance(part, File)]).refs()


def identity(input: object) -> Any:
    """What tells a loaded input from any other. Objects count as given, since validation may generate values."""
    return input if isinstance(input, str) else [_identity(part) for part in as_parts(input)]


def recorded(input: object) -> Any:
    """As a row has it. A file is always in a list, so that it can't be read back as an object."""
    if not isinstance(input, list | tuple | Path | File):
        return as_data(input)
    return [_recorded(part) for part in as_parts(input)]


def _read(path: Path) -> File:
    try:
        if path.is_dir():
            raise ConfigError(f"{path.name!r} is a folder. Give it a batch of its own.")
        if path.exists() and not path.is_file():  # Reading a pipe would wait for ever.
            raise ConfigError(f"{path.name!r} isn't a regular file.")
    except OSError as error:
        raise ConfigError(f"The file {path.name!r} can't be read: {error.strerror}") from None
    return File(path.absolute())


def _identity(part: object) -> Any:
    if isinstance(part, File):
        return ["file", part.name, hash_of(part.data)]
    if isinstance(part, str):
        return clean(part)
    if isinstance(part, PastRun):  # Without the fields that it doesn't use, so that earlier results still match.
        part = part.model_dump()
    return ["object", json.dumps(json.loads(to_json(as_data(part))), sort_keys=True)]


def _recorded(part: object) -> Any:
    if isinstance(part, Path | File):
        return {"file": clean(str(part)) if isinstance(part, Path) else part.name}
    return clean(part) if isinstance(part, str) else as_data(part)

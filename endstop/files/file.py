"""`File`: a picture or a document for a model to read."""

import base64
import os
from pathlib import Path
from weakref import WeakKeyDictionary

from endstop import background
from endstop.exceptions import ConfigError
from endstop.files.checking import Fitted, check
from endstop.files.checking import hash_of as hash_of
from endstop.records.files import LONGEST_NAME, InlineFile, label
from endstop.records.limits import FILE_LIMIT

WHITESPACE = b" \t\n\r\f\v"


class File:
    """A picture, a PDF or a document, for an input, a steering message or a tool's result.

    It is made fit for the model when it is sent: a picture is turned upright, scaled and stripped of its metadata, and
    an Office document or an e-mail becomes text, which needs the extra `documents`. `data` stays as you gave it.

    Give either a local `path`, which is read at once, or `data`. Never give a path that a remote caller names.

    Args:
        name: What the model and the events call it. By default, the path's last part.
        media_type: What you take it for. The bytes decide, but text is refused if this says a picture or a PDF.

    Raises:
        ConfigError: The file can't be read, or is empty or too large. A corrupt one is refused when it is sent.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | None = None,
        name: str | None = None,
        media_type: str | None = None,
    ) -> None:
        if isinstance(path, str | os.PathLike) and data is None:
            data, name = _read(path), name or Path(path).name
        elif path is not None or not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError('A File takes either a path or bytes: File("scan.pdf") or File(data=png).')
        self.data, self.media_type = bytes(data), media_type
        printable = "".join(char if char.isprintable() else "?" for char in name or "")
        self.name = printable[-LONGEST_NAME:] or f"file-{hash_of(self.data)[:8]}"
        if not self.data:
            raise ConfigError(f"The file {self.name!r} is empty.")
        if len(self.data) > FILE_LIMIT:
            raise ConfigError(f"The file {self.name!r} is over the limit of {FILE_LIMIT:,} bytes. Split or shrink it.")

    def __repr__(self) -> str:
        return f"<File {self.name}, {len(self.data):,} bytes>"

    def __str__(self) -> str:
        return label(self.name)


# Checking a file takes a while, and a batch may send one with every run.
_checked: WeakKeyDictionary[File, list[Fitted]] = WeakKeyDictionary()


async def fitted(file: File) -> list[Fitted]:
    """All that `file` becomes for a model. It raises what `checking.check` does."""
    if file not in _checked:
        _checked[file] = await check(file.data, file.name, file.media_type)
    return _checked[file]


def fitted_now(file: File) -> list[Fitted]:
    """`fitted`, which blocks unless the file has been checked."""
    return _checked.get(file) or background.submit(fitted(file), thread="endstop-checking").result()


def to_inline(file: File) -> InlineFile:
    return InlineFile(
        file=f"data:{file.media_type or ''};base64,{base64.b64encode(file.data).decode()}", name=file.name
    )


def from_inline(inline: InlineFile) -> File:
    head, marker, encoded = inline.file.partition(";base64,")
    try:
        if not (head.startswith("data:") and marker):
            raise ValueError("it doesn't begin like data:image/png;base64,")
        data = base64.b64decode(encoded.encode().translate(None, WHITESPACE), validate=True)
    except ValueError as error:
        raise ConfigError(f"The file {inline.name!r} isn't a data URI: {error}") from None
    return File(data=data, name=inline.name, media_type=head.removeprefix("data:"))


def _read(path: str | os.PathLike[str]) -> bytes:
    if "://" in str(path) or str(path).startswith("data:"):
        raise ConfigError("A File is never made from a URL. Fetch it yourself, and pass data=.")
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(FILE_LIMIT + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"The file {str(path)!r} can't be read: {getattr(error, 'strerror', error)}") from None

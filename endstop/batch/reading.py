"""`read_items`: a file of inputs, read and checked as a whole."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from endstop.batch import formats
from endstop.batch.formats import Record
from endstop.batch.items import Item, checked
from endstop.batch.text import decode
from endstop.exceptions import ConfigError

Format = Literal["jsonl", "csv", "lines"]

PARSERS = {"jsonl": formats.json_lines, "csv": formats.table, "lines": formats.plain_lines}
SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}


def read_items(
    path: str | os.PathLike[str], *, format: Format | None = None, encoding: str | None = None
) -> list[Item]:
    """Return the items in a file: JSON Lines, CSV, or plain text with one input on each line.

    A row has an `input`, and optionally an `id` and a `context`. Where the file has no ids, an item's id
    is its position, from 1.

    Args:
        format: By default the file's suffix tells, or else its content.
        encoding: For a file that is neither UTF-8 nor begins with a byte order mark.

    Raises:
        ConfigError: The file can't be read, is empty or is malformed. The message names the line and the cause.
    """
    path = Path(path)
    if format is not None and format not in PARSERS:
        raise ConfigError(f"There is no format {format!r}. There are: {', '.join(PARSERS)}.")
    try:
        text = decode(path.read_bytes(), encoding)
        parse = PARSERS[format or SUFFIXES.get(path.suffix.lower()) or _recognise(text)]
        if not text.strip() or not (records := list(parse(text))):
            raise ConfigError("The file has no inputs.")
        return checked(_placed(records))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _recognise(text: str) -> Format:
    if formats.looks_like_json(text):
        return "jsonl"
    if not (header := formats.find_header(text)):
        return "lines"
    # Lines above a header are dropped as a title, which would lose inputs if this is no table after all.
    if any(line.strip() for line in text.split("\n", header.line)[: header.line - 1]):
        raise ConfigError(f'line {header.line}: This may be a header, or an input. Give the format: "csv" or "lines".')
    return "csv"


def _placed(records: Sequence[Record]) -> Iterator[tuple[str, Item]]:
    has_ids = any(not _is_blank(record.fields.get("id")) for record in records)
    for position, (line, fields) in enumerate(records, 1):
        place = f"line {line}"
        id = _id(place, fields.get("id")) if has_ids else str(position)
        input = "" if fields["input"] is None else fields["input"]
        yield place, Item(id=id, input=input, context=_context(place, fields.get("context")))


def _id(place: str, value: Any) -> str:
    if _is_blank(value):
        raise ConfigError(f"{place}: There is no id, though other inputs have one. Give one to all or none.")
    if isinstance(value, float) and value.is_integer():  # As pandas writes whole numbers.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{place}: An id is text or a whole number, not {value!r:.80}.")
    return str(value)


def _context(place: str, value: Any) -> dict[str, Any]:
    if _is_blank(value):
        return {}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise ConfigError(
            f'{place}: "context" is trusted data for tools, as a JSON object, not {value!r:.60}. '
            "Text for the model belongs in the input. Rename the column to have it ignored."
        )
    return value


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())

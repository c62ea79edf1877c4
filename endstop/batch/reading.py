"""`read_items`: a file of inputs, read and checked as a whole, or a folder of them."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from endstop.agent.config import AgentConfig
from endstop.batch import folders, formats
from endstop.batch.columns import Columns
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
    path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    encoding: str | None = None,
    agent: AgentConfig[Any] | str | None = None,
    ignore_columns: Sequence[str] = (),
) -> list[Item]:
    """Return the items in a file: JSON Lines, CSV, or plain text with one input on each line.

    A row has an `input`, and optionally an `id` and a `context`. Where the file has no ids, an item's id
    is its position, from 1. A folder has an item for each file that isn't hidden, with the file's name as its id.

    Args:
        format: By default the file's suffix tells, or else its content.
        encoding: For a file that is neither UTF-8 nor begins with a byte order mark.
        agent: If it has an `input_schema`, the columns are that schema's fields, and each row is checked against it.
            A table's numbers, dates and booleans are read as spreadsheets write them, if they have one meaning.
        ignore_columns: Those to leave out of such an input. Any other column that is no field is an error.

    Raises:
        ConfigError: The file can't be read, is empty or is malformed. The message names the line and the cause.
    """
    path = Path(path)
    if format is not None and format not in PARSERS:
        raise ConfigError(f"There is no format {format!r}. There are: {', '.join(PARSERS)}.")
    if isinstance(ignore_columns, str):
        raise ConfigError(f"ignore_columns is a list of names, such as [{ignore_columns!r}].")
    shape = agent.derived.input_shape if isinstance(agent, AgentConfig) else None
    columns = Columns(shape, ignore_columns) if shape else None
    try:
        if path.is_dir():
            return checked(((item.id, item) for item in folders.items_in(path)), agent)
        text = decode(path.read_bytes(), encoding)
        format = format or SUFFIXES.get(path.suffix.lower())
        if not text.strip() or not (records := list(_records(text, format, columns))):
            raise ConfigError("The file has no inputs.")
        return checked(_placed(records), agent)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _records(text: str, format: Format | None, columns: Columns | None) -> Iterable[Record]:
    if not columns or format == "lines":
        return PARSERS[format or _recognise(text)](text)
    is_json = format == "jsonl" if format else formats.looks_like_json(text)
    if is_json:
        return map(columns.arrange, formats.json_objects(text))
    return columns.arrange_table(formats.whole_table(text, columns.knows))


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
    for position, (line, fields, *_) in enumerate(records, 1):
        place = f"line {line}"
        id = read_id(place, fields.get("id")) if has_ids else str(position)
        input = "" if fields["input"] is None else fields["input"]
        if not isinstance(input, str | dict):
            raise ConfigError(f"{place}: The input must be a string or an object, not {type(input).__name__}.")
        yield place, Item(id=id, input=input, context=read_context(place, fields.get("context")))


def read_id(place: str, value: Any) -> str:
    if _is_blank(value):
        raise ConfigError(f"{place}: There is no id, though other inputs have one. Give one to all or none.")
    if isinstance(value, float) and value.is_integer():  # As pandas writes whole numbers.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{place}: An id is text or a whole number, not {value!r:.80}.")
    return str(value)


def read_context(place: str, value: Any) -> dict[str, Any]:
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

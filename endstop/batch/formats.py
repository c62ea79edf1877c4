"""From text to records: JSON Lines, CSV and plain lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from endstop.batch.text import line_at
from endstop.exceptions import ConfigError

FIELDS = ("id", "input", "context")
DELIMITERS = ",;\t|"
# For a table of one column, where a comma is part of the text. No text holds it.
NO_DELIMITER = "\0"
MOST_TITLE_LINES = 50
FOR_FIELDS = "To fill an input_schema, give the agent as FILE:NAME (agent= in Python)."
BETWEEN_VALUES = re.compile(r"[\s,\x1e]*")


class Record(NamedTuple):
    """`header` is the line that names a table's columns."""

    line: int
    fields: dict[str, Any]
    header: int | None = None
    delimiter: str = ""


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def plain_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Record(number, {"input": line.strip()})


def json_lines(text: str) -> Iterator[Record]:
    return (Record(record.line, _json_fields(record.line, record.fields)) for record in json_objects(text))


def json_objects(text: str) -> Iterator[Record]:
    """Objects or strings, each on one line or on several, bare or in one array."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text.startswith("[", start) and text.endswith("]", 0, end):
        start, end = start + 1, end - 1
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (start := _skip(text, start)) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = "" if error.lineno == line else f" on line {error.lineno}"
            raise ConfigError(f"line {line}: This isn't JSON. At column {error.colno}{near}: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {line}: This JSON can't be read: {error}") from None
        if not isinstance(value, str | dict):
            raise ConfigError(f'line {line}: Expected an object such as {{"input": "..."}}, not {value!r:.80}.')
        yield Record(line, {"input": value} if isinstance(value, str) else value)


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _skip(text: str, start: int) -> int:
    return match.end() if (match := BETWEEN_VALUES.match(text, start)) else start


def _json_fields(line: int, value: dict[str, Any]) -> dict[str, Any]:
    names = [_name(key) for key in value]
    _check_distinct(line, names)
    if "input" not in names:
        raise ConfigError(f'line {line}: There is no "input". The keys are: {", ".join(value):.200}. {FOR_FIELDS}')
    return {name: each for name, each in zip(names, value.values(), strict=True) if name in FIELDS}


def table(text: str) -> Iterator[Record]:
    """The rows below the first one that has a cell named `input`. What is above it is a title."""
    if not (header := find_header(text)):
        first = text.strip().partition("\n")[0]
        raise ConfigError(
            f'line {line_at(text, text.index(first))}: No column is named "input" in {first!r:.120} or below '
            f'it. Add a header row that names one, or give the format "lines" if each line is an input. {FOR_FIELDS}'
        )
    _check_distinct(header.line, names := _names(header.names))
    for line, cells in _body(text, header):
        yield Record(line, {name: cell for name, cell in zip(names, cells, strict=True) if name in FIELDS})


def whole_table(text: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """Every column, by its name as written. The header is the first of the lines with the most known names."""
    if not (headers := list(_headers(text))):
        raise ConfigError(f"There is no header row in the first {MOST_TITLE_LINES} lines.")
    header = max(headers, key=lambda each: (sum(map(is_known, each.names)), -each.line, _width(each)))
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f'line {header.line}: "{twice[0]}" is there {names.count(twice[0])} times. Keep one.')
    for line, cells in _body(text, header):
        columns = zip(names, header.names, cells, strict=True)
        yield Record(
            line, {name: cell for name, written, cell in columns if written or cell}, header.line, header.delimiter
        )


def _body(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row with as many cells as the header."""
    names = _names(header.names)
    for line, cells in _rows(text, header):
        if not any(cells) or _names(cells) == names:  # Joined files repeat their header.
            continue
        if any(cells[len(header.names) :]):
            raise ConfigError(
                f"line {line}: There are more cells than the {len(header.names)} columns that line "
                f"{header.line} names. Put quotes around a cell that holds {header.delimiter!r}."
            )
        yield line, (cells + [""] * len(names))[: len(names)]


def find_header(text: str) -> Header | None:
    found = [header for header in _headers(text) if "input" in _names(header.names)]
    return max(found, key=lambda header: (-header.line, _width(header)), default=None)


def _headers(text: str) -> Iterator[Header]:
    """Each way to read one of the first lines as a header."""
    for number, line in enumerate(islice(io.StringIO(text), MOST_TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if names := [cell.strip() for cell in cells[: len(_names(cells))]]:
                    yield Header(number, delimiter if len(cells) > 1 else NO_DELIMITER, names)


def _width(header: Header) -> tuple[int, bool]:
    return len(header.names), header.delimiter != NO_DELIMITER


def _rows(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    below = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    with _cells_up_to(len(text)):
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells]
                line = header.line + reader.line_num + 1
        except csv.Error:
            raise ConfigError(
                f"line {line}: A quoted cell doesn't end at its closing quote, or has none. "
                'Put quotes around the whole cell, and write a quote inside it as "".'
            ) from None


@contextmanager
def _cells_up_to(length: int) -> Iterator[None]:
    """The csv module's limit is global, and lower than that of an input."""
    before = csv.field_size_limit(max(length, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _name(cell: str) -> str:
    return cell.strip().casefold()


def _names(cells: list[str]) -> list[str]:
    """Without the empty columns that a spreadsheet adds on the right."""
    names = [_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _check_distinct(line: int, names: list[str]) -> None:
    for name in FIELDS:
        if names.count(name) > 1:
            raise ConfigError(f'line {line}: "{name}" is there {names.count(name)} times. Keep one.')

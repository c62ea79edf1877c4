"""A table's cells, each read by the type of its field.

A row's run id comes from its input. So a cell that validation reads rightly stays as it is written, and a batch that
an earlier release began still knows its rows.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from endstop.batch.cells import dates, numbers
from endstop.batch.cells.column import Column
from endstop.tools.arguments import Schema, alternatives, fit
from endstop.tools.shape import Shape

Rows = Mapping[int, dict[str, Any]]

# As spreadsheets translate TRUE and FALSE, and as people answer yes and no.
BOOLEANS = {
    "true": "true wahr vrai verdadero vero verdadeiro waar sant sand sann tosi prawda pravda igaz истина doğru "
    "yes ja oui sí si sì sim tak да ✓ ✔ ☑",
    "false": "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis ложь yanliş yanlış "  # noqa: RUF001
    "no nein non não nee nej nei nie нет ✗ ✘ ☐",
}
# A decimal comma, or a date with points. Where those are written, a point in a number may group thousands.
CONTINENTAL = re.compile(r"\d,(\d\d?|\d{4,})(?![\d,])|\b\d\d?\.\d\d?\.(\d\d|\d{4})\b")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def respell(rows: Rows, shape: Shape[Any], delimiter: str) -> None:
    """Rewrite the cells of `rows`, which are inputs by their lines, or raise a `ConfigError` that names a cell."""
    kinds = {name: kind for name in shape.schema["properties"] if (kind := _kind(name, shape.exact_schema))}
    columns = [Column(name, {line: row[name] for line, row in rows.items() if row.get(name)}) for name in kinds]
    if not any(column.cells for column in columns):
        return
    refused = {line: _refused(row, shape) for line, row in rows.items()}
    has_signs = any(CONTINENTAL.search(cell) for column in columns for cell in column.cleaned().values())
    for column in columns:
        name, kind = column.name, kinds[column.name]
        valid = {line: cell for line, cell in column.cells.items() if name not in refused[line]}
        if shape.parses_itself(name) and not all(_is_standard(cell, kind) for cell in valid.values()):
            continue  # The user's validator takes what Pydantic wouldn't, so it knows how this column is written.
        if kind == {"number"}:
            texts = _numbers(column, shape.schema, valid, may_have_commas=delimiter == ";" or has_signs)
        elif kind == {"boolean"}:
            texts = {line: text for line, text in _booleans(column).items() if line not in valid}
        else:
            # Validation takes 20260319 for a count of seconds.
            misread = {line for line, cell in valid.items() if cell.isdecimal()}
            texts = {
                line: text for line, text in dates.read(column, kind).items() if line not in valid or line in misread
            }
        for line, text in texts.items():
            rows[line][name] = text


def _kind(name: str, schema: Schema) -> set[str] | None:
    """A number, a boolean, or the formats of a date or time. None if the field takes anything else, such as text."""
    kind = {
        "number" if option.get("format") == "decimal" else option.get("format") or option.get("type", "any")
        for option in alternatives(schema["properties"][name], schema)
        if isinstance(option.get("type", ""), str) and not _is_a_word(option)
    } - {"null"}
    if kind and kind <= {"number", "integer"}:
        return {"number"}
    return kind if kind == {"boolean"} or kind <= {"date", "date-time", "time"} else None


def _is_a_word(option: Schema) -> bool:
    """Such as the second half of `int | Literal["unknown"]`."""
    return option.get("type") == "string" and ("enum" in option or "const" in option)


def _refused(row: dict[str, Any], shape: Shape[Any]) -> set[str]:
    """The fields whose cells don't pass as they are written. A fault that names no field may be any one's."""
    try:
        shape.load(fit(row, shape.exact_schema, shape.exact_schema, 0))
    except Exception as error:  # A validator may raise anything.
        places = (
            [each["loc"] for each in error.__cause__.errors()] if isinstance(error.__cause__, ValidationError) else []
        )
        return {str(place[0]) for place in places} if places and all(places) else set(row)
    return set()


def _is_standard(cell: str, kind: set[str]) -> bool:
    return kind == {"boolean"} or bool(numbers.PLAIN.fullmatch(cell) if kind == {"number"} else ISO_DATE.match(cell))


def _numbers(column: Column, schema: Schema, valid: Mapping[int, str], *, may_have_commas: bool) -> dict[int, str]:
    field = schema["properties"][column.name]
    options = [each for each in alternatives(field, schema) if each.get("type") in ("number", "integer")]
    values = numbers.read(column, options, field, may_have_commas=may_have_commas)
    return {
        line: f"{value:f}"
        for line, value in values.items()
        if not (line in valid and numbers.PLAIN.fullmatch(valid[line]) and Decimal(valid[line]) == value)
    }


def _booleans(column: Column) -> dict[int, str]:
    meanings = {word: value for value, words in BOOLEANS.items() for word in words.split()}
    return {line: meanings[cell.lower()] for line, cell in column.cleaned().items() if cell.lower() in meanings}

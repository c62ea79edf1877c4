"""From a file's columns, or the keys of its objects, to the fields of an agent's `input_schema`."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from endstop.batch.formats import FIELDS, Record
from endstop.exceptions import ConfigError
from endstop.tools.arguments import Schema, accepting, alternatives

# Where a spreadsheet puts semicolons between cells, a point may group thousands.
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


class Columns:
    """`id`, `input` and `context` keep their usual meaning unless they are fields. An `id` field is both."""

    def __init__(self, schema: Schema, ignored: Collection[str]) -> None:
        self._schema, self._ignored = schema, set(map(_plain, ignored))
        self._fields: dict[str, Any] = schema["properties"]
        self._names = {_plain(name): name for name in (*FIELDS, *self._fields)}

    def knows(self, name: str) -> bool:
        return _plain(name) in self._names

    def arrange(self, record: Record) -> Record:
        """The record as an `id`, a `context` and an `input` that has all the rest."""
        if {"run_id", "ending", "input"} <= record.fields.keys() and "run_id" not in self._fields:  # A result.
            return record
        given = self._named(record)
        own = {name: given.pop(name) for name in FIELDS if name in given and name not in self._fields}
        for name, value in given.items():
            if _plain(name) == "id":
                own["id"] = value
        if record.delimiter == ";":
            self._check_numbers(record.line, given)
        if "input" not in own:
            return Record(record.line, own | {"input": self._filled(given) if record.header else given})
        if beside := [name for name in given if _plain(name) != "id"]:
            raise ConfigError(
                f'line {record.header or record.line}: "input" is no field of the input_schema, so it would be the '
                f"whole input, and {beside[0]!r} would be lost. Rename it, or leave it out."
            )
        if isinstance(own["input"], dict):
            own["input"] = self._named(Record(record.line, own["input"]), reserved=False)
        return Record(record.line, own)

    def _named(self, record: Record, *, reserved: bool = True) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for written, value in record.fields.items():
            if _plain(written) in self._ignored:
                continue
            name = written if written in self._fields else self._names.get(_plain(written), written)
            if not (name in self._fields or (reserved and name in FIELDS) or self._schema.get("additionalProperties")):
                raise ConfigError(f"line {record.header or record.line}: {self._unknown(written)}")
            if name in named:
                raise ConfigError(f'line {record.header or record.line}: "{name}" is there 2 times. Keep one.')
            named[name] = value
        return named

    def _unknown(self, written: str) -> str:
        close = get_close_matches(_plain(written), self._names, n=1)
        hint = f"Is it {self._names[close[0]]!r}?" if close else f"The fields are: {', '.join(self._fields):.300}."
        fix = "Rename it, or leave it out with --ignore-column (ignore_columns= in Python)."
        return f"{written!r:.80} is no field of the input_schema. {hint} {fix}"

    def _check_numbers(self, line: int, cells: dict[str, str]) -> None:
        for name, cell in cells.items():
            kinds = [option.get("type") for option in alternatives(self._fields.get(name), self._schema)]
            if ("number" in kinds or "integer" in kinds) and MAYBE_THOUSANDS.fullmatch(cell):
                fix = f"Write {cell.replace('.', '')} or {cell}0."
                raise ConfigError(f"line {line}: {name}: The point in {cell} may group thousands. {fix}")

    def _filled(self, cells: dict[str, Any]) -> dict[str, Any]:
        """An empty cell means the default, or null for a field that has no default and allows that."""
        required = self._schema.get("required", ())
        return {
            name: cell or None
            for name, cell in cells.items()
            if cell or (name in required and accepting(None, alternatives(self._fields[name], self._schema)))
        }


def _plain(name: str) -> str:
    """The same for Order ID, order-id, orderId and order_id."""
    return re.sub(r"[\s_-]+", "", name).casefold()

"""From a file's columns, or the keys of its objects, to the fields of an agent's `input_schema`."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

from endstop.batch.cells.table import respell
from endstop.batch.formats import FIELDS, Record
from endstop.exceptions import ConfigError
from endstop.tools.arguments import accepting, alternatives
from endstop.tools.shape import Shape


class Columns:
    """`id`, `input` and `context` keep their usual meaning unless they are fields. An `id` field is both."""

    def __init__(self, shape: Shape[Any], ignored: Collection[str]) -> None:
        self._shape, self._schema, self._ignored = shape, shape.schema, set(map(_plain, ignored))
        self._fields: dict[str, Any] = shape.schema["properties"]
        self._names = {_plain(name): name for name in (*FIELDS, *self._fields)}

    def knows(self, name: str) -> bool:
        return _plain(name) in self._names

    def arrange_table(self, rows: Iterable[Record]) -> list[Record]:
        """Each row arranged, with its numbers, dates and booleans in the forms that validation reads."""
        written = list(rows)
        arranged = [self.arrange(row) for row in written]
        inputs = {row.line: row.fields["input"] for row in arranged if isinstance(row.fields["input"], dict)}
        if inputs:
            respell(inputs, self._shape, written[0].delimiter)
        return arranged

    def arrange(self, record: Record) -> Record:
        """The record as an `id`, a `context` and an `input` that has all the rest."""
        if {"run_id", "ending", "input"} <= record.fields.keys() and "run_id" not in self._fields:  # A result.
            return record
        given = self._named(record)
        own = {name: given.pop(name) for name in FIELDS if name in given and name not in self._fields}
        for name, value in given.items():
            if _plain(name) == "id":
                own["id"] = value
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

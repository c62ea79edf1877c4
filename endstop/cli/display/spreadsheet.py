"""CSV that a spreadsheet opens safely."""

import csv
import io
import sys
import unicodedata
from collections.abc import Iterable, Sequence

from endstop.cli.display.output import safe

# A spreadsheet runs a cell that begins with one of these, even if it is quoted.
FORMULA_STARTS = ("=", "+", "-", "@")


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """Text is quoted and numbers aren't. The byte order mark tells Excel that it is UTF-8, whatever the locale."""
    writer = csv.writer(written := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    sys.stdout.flush()
    sys.stdout.buffer.write(written.getvalue().encode("utf-8-sig"))
    sys.stdout.buffer.flush()


def _as_text(cell: str) -> str:
    """Some locales also take the full-width forms of those characters."""
    cell = safe(cell)
    return f"'{cell}" if unicodedata.normalize("NFKC", cell).lstrip().startswith(FORMULA_STARTS) else cell

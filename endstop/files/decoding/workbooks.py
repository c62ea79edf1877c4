"""An Excel workbook as text: each sheet as CSV, with the letters and numbers by which its formulas name the cells."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from datetime import datetime, time
from typing import Any

from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.enclosed import Enclosed, Opener
from endstop.files.decoding.parts import LONGEST_TEXT, Part, UnusableError, too_much_text

# In bytes of XML, which has about ten for each byte of text. A workbook with more than `MUCH_XML` takes seconds.
MUCH_XML, MOST_XML = 1_000_000, 25_000_000
CELLS = re.compile(r"xl/(worksheets/[^/]+|sharedStrings)\.xml")
# In a number's format, "[$€-407]" is a currency, "[$-409]" is only a language, and "_€" is a space as wide as the sign.
CURRENCY = re.compile(r"\[\$([^\]-]+)|(?<![\[_])([$€£¥₹])")


def read(data: bytes, package: zipfile.ZipFile, allowance: Allowance, open_file: Opener) -> list[Part]:
    if (size := sum(entry.file_size for entry in package.infolist() if CELLS.fullmatch(entry.filename))) > MOST_XML:
        raise UnusableError(
            f"Its cells unpack to over {MOST_XML:,} bytes, which is more than a model can read. Split it."
        )
    if size > MUCH_XML:
        allowance.need_much(seconds=size / 1e6)
    with allowance.importing():
        from openpyxl import load_workbook

    # The library gives either the formulas or the values that were saved with them.
    book = saved = load_workbook(io.BytesIO(data), keep_links=False, rich_text=True)
    if any(cell.data_type == "f" for sheet in book.worksheets for cell in _cells(sheet).values()):
        saved = load_workbook(io.BytesIO(data), keep_links=False, rich_text=True, data_only=True)
    out, enclosed = io.StringIO(), Enclosed(open_file, allowance)
    for sheet in book.worksheets:
        _write_sheet(out, sheet, _cells(saved[sheet.title]))
    pictures = sorted(name for name in package.namelist() if name.startswith("xl/media/"))
    out.write(" ".join(enclosed.picture(package.read(name)) for name in pictures))
    return enclosed.after(out.getvalue())


def _cells(sheet: Any) -> dict[tuple[int, int], Any]:
    """The public way makes every cell up to the last that has a colour, which is often a million rows down."""
    cells: dict[tuple[int, int], Any] = sheet._cells  # noqa: SLF001
    return cells


def _write_sheet(out: io.StringIO, sheet: Any, saved: dict[tuple[int, int], Any]) -> None:
    from openpyxl.utils import get_column_letter

    rows: dict[int, dict[int, str]] = defaultdict(dict)
    for (row, column), cell in _cells(sheet).items():
        if shown := _shown(cell, saved.get((row, column))):
            rows[row][column] = shown
    columns = sorted({column for cells in rows.values() for column in cells})
    hidden = [range(each.min, each.max + 1) for each in sheet.column_dimensions.values() if each.hidden and each.min]
    out.write(f"## Sheet: {_marked(sheet.title, sheet.sheet_state != 'visible')}\n")
    writer = csv.writer(out, lineterminator="\n")
    letters = [_marked(get_column_letter(column), any(column in each for each in hidden)) for column in columns]
    writer.writerow(["row", *letters] if rows else ["[It is empty.]"])
    for row, cells in sorted(rows.items()):
        writer.writerow([_marked(row, sheet.row_dimensions[row].hidden), *(cells.get(each, "") for each in columns)])
        if out.tell() > LONGEST_TEXT:
            raise too_much_text()
    if merged := sorted(map(str, sheet.merged_cells.ranges)):
        out.write(f"[Merged cells: {', '.join(merged)}]\n")
    out.write("\n")


def _marked(name: object, is_hidden: bool) -> str:
    return f"{name} (hidden)" if is_hidden else str(name)


def _shown(cell: Any, saved: Any) -> str:
    """A formula follows its value, and stands alone if the program that wrote the file worked out none."""
    shown = _value(saved.value, cell.number_format) if saved is not None else ""
    if cell.data_type == "f" and (
        formula := cell.value if isinstance(cell.value, str) else getattr(cell.value, "text", "")
    ):
        shown = f"{shown} ({formula})" if shown else formula
    return f"{shown} [comment: {cell.comment.text}]".lstrip() if cell.comment else shown


def _value(value: object, number_format: str) -> str:
    """Numbers are never rounded as a sheet shows them, but keep what their format says that they mean."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case int() | float() if "%" in re.sub(r'"[^"]*"|[\\_].', "", number_format):
            return f"{value * 100:.15g}%"
        case int() if re.fullmatch("00+", number_format):  # Such as a postal code.
            return str(value).zfill(len(number_format))
        case int() | float():
            number = f"{value:.15g}" if isinstance(value, float) else str(value)
            return f"{number} {found[1] or found[2]}" if (found := CURRENCY.search(number_format)) else number
        case list():  # Text whose pieces are formatted differently.
            return "".join(map(_piece, value))
    return str(value)


def _piece(piece: Any) -> str:
    if isinstance(piece, str):
        return piece
    tag = {"superscript": "sup", "subscript": "sub"}.get(piece.font.vertAlign)
    text = f"<{tag}>{piece.text}</{tag}>" if tag else str(piece.text)
    return f"~~{text}~~" if piece.font.strike else text

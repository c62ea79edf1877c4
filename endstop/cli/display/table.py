"""A table whose cells are never cut or wrapped, since ids are there to be copied."""

from collections.abc import Sequence

from rich.text import Text

from endstop.cli.display.output import stdout, text


def print_table(columns: Sequence[str], rows: Sequence[Sequence[Text]]) -> None:
    table = [[text(name, "dim") for name in columns], *rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    console = stdout()
    for cells in table:
        padded = (cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=True))
        row = Text("  ").join(padded)
        row.rstrip()
        console.print(row, soft_wrap=True)

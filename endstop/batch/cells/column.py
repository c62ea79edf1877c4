"""A column of a table, and the ways of writing that all of its cells agree on."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from endstop.exceptions import ConfigError

# Each of these only looks like a character of ASCII, or can't be seen. NFKC would do too much: it makes 10² into 102.
LOOKALIKES = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}
    | dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2019\u02bc", "'")
    | dict.fromkeys("\u061c\u200b\u200e\u200f", "")
)
# No number or date is longer, and the patterns are slow on a long text.
LONGEST = 80


class Column(NamedTuple):
    """`cells` has the text of each cell that isn't empty, by its line."""

    name: str
    cells: Mapping[int, str]

    def cleaned(self) -> dict[int, str]:
        """The cells that may hold a value, with ordinary digits, signs and spaces."""
        short = {line: cell for line, cell in self.cells.items() if len(cell) <= LONGEST}
        return {line: " ".join(cell.translate(LOOKALIKES).split()) for line, cell in short.items()}

    def error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"line {line}: {self.name}: {message}")

    def agreed(self, ways: Mapping[int, Collection[str]], difference: str) -> set[str]:
        """The ways of writing that explain every cell. If none does, an error names two cells' `difference`."""
        common: set[str] = set()
        settled_at = 0
        for line, own in ways.items():
            if not settled_at or set(own) < common:
                common, settled_at = set(own), line
            elif common.isdisjoint(own):
                other = f"{self.cells[settled_at]} on line {settled_at}"
                raise self.error(line, f"{self.cells[line]} and {other} {difference}. Write the whole column one way.")
        return common

"""HTML as Markdown. What the library would lose, and so change the meaning of, is first put in a form that it keeps."""

import re
from itertools import takewhile
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

CELLS = ("td", "th")
# HTML lets these go without their end tags. Each is ended by the start of the next.
ENDS = {"td": CELLS, "th": CELLS, "tr": (*CELLS, "tr"), "option": ("option",)}
STYLES = {
    "sup": re.compile(r"vertical-align\s*:\s*super", re.IGNORECASE),
    "sub": re.compile(r"vertical-align\s*:\s*sub", re.IGNORECASE),
    "del": re.compile(r"text-decoration[^;]*line-through", re.IGNORECASE),
}
# The library takes no span that is wider than this.
LONGEST_SPAN = 1_000


class _Page(BeautifulSoup):
    def handle_starttag(self, name: str, *arguments: Any, **options: Any) -> Tag | None:
        if name in ENDS:
            for tag in list(takewhile(lambda tag: tag.name != "table", reversed(self.tagStack))):
                if tag.name in ENDS[name]:
                    self.handle_endtag(tag.name)
        return super().handle_starttag(name, *arguments, **options)


def as_markdown(html: str) -> str:
    page = _Page(html, "html.parser")
    for tag in page.find_all(True):
        _keep_meaning(page, tag)
    for text in page.find_all(string=re.compile(r"\|")):
        if text.find_parent(CELLS):
            text.replace_with(type(text)(text.replace("|", r"\|")))
    converter = MarkdownConverter(
        heading_style="ATX", escape_asterisks=False, escape_underscores=False, sup_symbol="<sup>", sub_symbol="<sub>"
    )
    try:
        return converter.convert_soup(page)
    except RecursionError:  # Hundreds of paragraphs that are never closed are taken to lie within one another.
        return page.get_text("\n", strip=True)


def _keep_meaning(page: _Page, tag: Tag) -> None:
    match tag.name:
        case "table":
            _fill_row_spans(page, tag)
        case "strike":
            tag.name = "del"
        case "input":
            tag.insert_before(f" {_shown_input(tag)} ")  # Or two boxes with 1 and 2 would read as 12.
        case "option":
            tag.insert_before(" ☒ " if tag.has_attr("selected") else " ☐ ")
    for name, style in STYLES.items():
        if tag.name not in (name, "table", "tbody", "tr") and style.search(str(tag.get("style", ""))):
            (marked := page.new_tag(name)).extend(list(tag.contents))
            tag.append(marked)


def _shown_input(tag: Tag) -> str:
    kind = str(tag.get("type", "")).lower()
    if kind in ("checkbox", "radio"):
        return "☒" if tag.has_attr("checked") else "☐"
    return "" if kind in ("hidden", "password") else str(tag.get("value", ""))


def _fill_row_spans(page: _Page, table: Tag) -> None:
    """Markdown has no cell that spans rows. With nothing in its place, the cells beside it would change columns."""
    for group in (table, *table.find_all(("thead", "tbody", "tfoot"), recursive=False)):
        covered_through: dict[int, int] = {}
        for number, row in enumerate(group.find_all("tr", recursive=False)):
            column = 0
            for cell in row.find_all(CELLS, recursive=False):
                while covered_through.get(column, -1) >= number:
                    cell.insert_before(page.new_tag(cell.name))
                    column += 1
                columns = range(column, column := column + _span(cell, "colspan"))
                covered_through |= dict.fromkeys(columns, number + _span(cell, "rowspan") - 1)


def _span(cell: Tag, name: str) -> int:
    given = re.match(r"\s*([0-9]{1,4})", str(cell.get(name, "")))
    return min(max(int(given[1]), 1), LONGEST_SPAN) if given else 1

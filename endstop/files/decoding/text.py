"""Plain text, and whether it is a web page."""

import re

from endstop.files import encodings
from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import LONGEST_TEXT, too_much_text

PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--.{0,500}?-->\s*)?<(!doctype html|html)\b", re.IGNORECASE | re.DOTALL)


def decode(data: bytes, allowance: Allowance) -> str | None:
    """None if it isn't text."""
    with allowance.importing():
        import chardet  # noqa: F401  Here its loading doesn't count as the file's time.

    encoding = encodings.guess(data, LONGEST_TEXT)
    if not encoding and data.count(0) <= len(data) // 10:
        encoding = encodings.guess(data := encodings.without_terminal_codes(data), LONGEST_TEXT)
    return data.decode(encoding, "replace") if encoding else None


def is_html(text: str) -> bool:
    return bool(PAGE.match(text[:2_000]))


def from_html(html: str, allowance: Allowance) -> str:
    """As Markdown, which keeps tables and links. Nothing that the page refers to is fetched."""
    with allowance.importing():
        from endstop.files.decoding import web_pages

    html = re.sub(r"data:[\w/+.;=-]{0,80};base64,[\w+/=%\s]*", "", html)
    if len(html) > 5 * LONGEST_TEXT:
        raise too_much_text()
    return web_pages.as_markdown(html)

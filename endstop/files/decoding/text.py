"""Plain text, HTML and rich text."""

import re

from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import LONGEST_TEXT, too_much_text

# The other Latin code pages are left out, since a short text in Windows-1252 is easily taken for one of them, which
# turns a pound sign into a letter.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "gb18030", "big5hkscs", "cp949"),
)
# With only a few accents to go by, the library's answer is a mere guess, and Windows-1252 is far likelier.
GUESS = 0.1
PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--.{0,500}?-->\s*)?<(!doctype html|html)\b", re.IGNORECASE | re.DOTALL)


def decode(data: bytes, allowance: Allowance) -> str | None:
    """None if it isn't text."""
    with allowance.importing():
        import chardet

    found = chardet.detect(data, max_bytes=LONGEST_TEXT, include_encodings=ENCODINGS)
    return found["encoding"] and data.decode(found["encoding"] if found["confidence"] > GUESS else "cp1252", "replace")


def is_html(text: str) -> bool:
    return bool(PAGE.match(text[:2_000]))


def from_html(html: str, allowance: Allowance) -> str:
    """As Markdown, which keeps tables and links. Nothing that the page refers to is fetched."""
    with allowance.importing():
        from bs4 import BeautifulSoup
        from markdownify import markdownify

    html = re.sub(r"data:[\w/+.;=-]{0,80};base64,[\w+/=%\s]*", "", html)
    if len(html) > 5 * LONGEST_TEXT:
        raise too_much_text()
    try:
        return markdownify(html, heading_style="ATX", escape_asterisks=False, escape_underscores=False)
    except RecursionError:  # Hundreds of paragraphs or cells that are never closed are taken to lie within one another.
        return BeautifulSoup(html, "html.parser").get_text("\n", strip=True)


def from_rtf(data: bytes, allowance: Allowance) -> str:
    with allowance.importing():
        from striprtf.striprtf import rtf_to_text

    text: str = rtf_to_text(data.decode("cp1252", "replace"), errors="replace")  # type: ignore[no-untyped-call,unused-ignore]
    # Rich text writes an emoji as the two halves that UTF-16 has for it.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

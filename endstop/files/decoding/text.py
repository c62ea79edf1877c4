"""Plain text: which encoding it is in, and whether it is a web page."""

import re
from contextlib import suppress

from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import LONGEST_TEXT, too_much_text

# The other Latin code pages are left out, since a short text in Windows-1252 is easily taken for one of them, which
# turns a pound sign into a letter.
CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "big5hkscs", "cp949")
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *CODE_PAGES)
# With only a few accents to go by, the library's answer is a mere guess, and Windows-1252 is far likelier.
GUESS = 0.1
# The second byte of a Chinese or Japanese character may be any of ASCII's from "@" on.
WORD = re.compile(rb"[@-~\x80-\xff]+")
ASCII = bytes(range(128))
MOST_WORDS = 2_000
TERMINAL_CODE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--.{0,500}?-->\s*)?<(!doctype html|html)\b", re.IGNORECASE | re.DOTALL)


def decode(data: bytes, allowance: Allowance) -> str | None:
    """None if it isn't text."""
    with allowance.importing():
        import chardet

    found = chardet.detect(data, max_bytes=LONGEST_TEXT, include_encodings=ENCODINGS)
    if not found["encoding"] and data.count(0) <= len(data) // 10:
        # A log may have a terminal's colours in it, or the zeros that a crash leaves behind.
        data = TERMINAL_CODE.sub(b"", data).replace(b"\0", b"")
        found = chardet.detect(data, max_bytes=LONGEST_TEXT, include_encodings=ENCODINGS)
    if not (encoding := found["encoding"]):
        return None
    if found["confidence"] <= GUESS:
        encoding = "cp1252"
    if encoding.lower().startswith(("utf", "ascii")):
        return data.decode(encoding, "replace")
    if _is_damaged_utf8(text := data.decode("utf-8-sig", "replace")):
        return text
    if encoding.endswith("1252") and (words := _words_of_another_script(data)):
        # The library judges by the whole file, in which a few names count for nothing beside the rest.
        guesses = [chardet.detect(gap.join(words), include_encodings=CODE_PAGES) for gap in (b" ", b"")]
        with suppress(ValueError):
            return data.decode(max(guesses, key=lambda guess: guess["confidence"])["encoding"] or encoding)
    return data.decode(encoding, "replace")


def _is_damaged_utf8(text: str) -> bool:
    """Text in another encoding is seldom valid UTF-8 by chance, so most of its characters would be faults."""
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii >= 3 * text.count("\ufffd")


def _words_of_another_script(data: bytes) -> list[bytes]:
    """The words that aren't ASCII. There are none if they look Western, with an accent or a sign here and there."""
    words = [word for word in dict.fromkeys(WORD.findall(data[:LONGEST_TEXT])) if not word.isascii()][:MOST_WORDS]
    dense = sparse = 0
    for word in words:
        high = word.translate(None, ASCII)
        if len(word) >= 4 and 2 * len(high) > len(word) and len(set(high)) > 1:
            dense += len(high)
        else:
            sparse += len(high)
    return words if dense > sparse else []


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

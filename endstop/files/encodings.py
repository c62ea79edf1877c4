"""Which encoding text is in when nothing names one: for a `File`, for a file in a workspace, and for a tool's bytes.

Child processes use this too, so it imports nothing of Endstop.
"""

import codecs
import re
from contextlib import suppress
from typing import BinaryIO

# UTF-32's marks come first, because one of them starts like UTF-16's.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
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
# A file of any size is judged by a sample, and so many of those are looked through for one that isn't all ASCII.
SAMPLE = 65_536
MOST_SAMPLES = 1_000


def guess(data: bytes, most: int) -> str | None:
    """By the first `most` bytes. None means that it isn't text. This needs the extra `documents`."""
    import chardet

    found = chardet.detect(data, max_bytes=most, include_encodings=ENCODINGS)
    if not (encoding := found["encoding"]):
        return None
    if found["confidence"] <= GUESS:
        encoding = "cp1252"
    if encoding.lower().startswith(("utf", "ascii")):
        return encoding
    if _is_damaged_utf8(data.decode("utf-8-sig", "replace")):
        return "utf-8-sig"
    if encoding.endswith("1252") and (words := _words_of_another_script(data[:most])):
        # The library judges by the whole file, in which a few names count for nothing beside the rest.
        guesses = [chardet.detect(gap.join(words), include_encodings=CODE_PAGES) for gap in (b" ", b"")]
        with suppress(ValueError):
            data.decode(likeliest := max(guesses, key=lambda each: each["confidence"])["encoding"] or encoding)
            return likeliest
    return encoding


def of_stream(file: BinaryIO) -> str | None:
    """The same in bounded memory, and with no library for Unicode. Without the extra, all else is Windows-1252."""
    sample = file.read(SAMPLE)
    for encoding, marks in MARKS.items():
        if sample.startswith(marks):
            return encoding
    if b"\0" in sample:
        return next((each for each in ("utf-16-le", "utf-16-be") if _is_mostly_ascii(sample, each)), None)
    for _ in range(MOST_SAMPLES):
        if not sample.isascii() or not (sample := file.read(SAMPLE)):
            break
    sample += file.readline(SAMPLE)  # So that it ends with a whole character.
    if "\ufffd" not in (text := codecs.getincrementaldecoder("utf-8")("replace").decode(sample)):
        return "utf-8"
    with suppress(ModuleNotFoundError):
        if (guessed := guess(without_terminal_codes(sample), 2 * SAMPLE)) and guessed != "ascii":
            return guessed
    return "cp1252" if text.replace("\ufffd", "").isascii() else "utf-8"


def without_terminal_codes(data: bytes) -> bytes:
    """A log may have a terminal's colours in it, or the zeros that a crash leaves behind."""
    return TERMINAL_CODE.sub(b"", data).replace(b"\0", b"")


def _is_mostly_ascii(data: bytes, encoding: str) -> bool:
    text = "".join(data.decode(encoding, "ignore").split())
    return text.isprintable() and sum(map(str.isascii, text)) > len(text) / 2


def _is_damaged_utf8(text: str) -> bool:
    """Text in another encoding is seldom valid UTF-8 by chance, so most of its characters would be faults."""
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii >= 3 * text.count("\ufffd")


def _words_of_another_script(data: bytes) -> list[bytes]:
    """The words that aren't ASCII. There are none if they look Western, with an accent or a sign here and there."""
    words = [word for word in dict.fromkeys(WORD.findall(data)) if not word.isascii()][:MOST_WORDS]
    dense = sparse = 0
    for word in words:
        high = word.translate(None, ASCII)
        if len(word) >= 4 and 2 * len(high) > len(word) and len(set(high)) > 1:
            dense += len(high)
        else:
            sparse += len(high)
    return words if dense > sparse else []

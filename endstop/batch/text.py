"""From a file's bytes to its text."""

import json
import re

from endstop.exceptions import ConfigError

NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"%PDF-": "a PDF. Save the inputs as CSV or plain text",
}
DOS_END_OF_FILE = "\x1a"
FENCED = re.compile(r"(\s*)```\w* *(\n.*)\n```\s*", re.DOTALL)


def decode(data: bytes, encoding: str | None) -> str:
    """The text, with `\\n` for every line end. An encoding is never guessed: a wrong one garbles silently."""
    for start, what in NOT_TEXT.items():
        if data.startswith(start):
            raise ConfigError(f"The file is {what}.")
    # These three are the answers that come from a byte order mark.
    marked = json.detect_encoding(data)
    encoding = marked.removesuffix("-sig") if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    try:
        text = _unix(data.decode(encoding))
    except LookupError:
        raise ConfigError(f"There is no encoding {encoding!r}. Try one such as cp1252.") from None
    except UnicodeDecodeError as error:
        line = _unix(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ConfigError(
            f"line {line}: The byte {data[error.start]:#04x} isn't {encoding.upper()}. Save the file as "
            "UTF-8, or give its encoding, which is cp1252 for Excel in Western Europe and the Americas."
        ) from None
    if "\0" in text:
        raise ConfigError(
            f"line {line_at(text, text.index(chr(0)))}: There is a NUL byte, so this isn't text in "
            f"{encoding.upper()}. Save the file as UTF-8, or give its encoding, such as utf-16-le."
        )
    # Files that were joined have a byte order mark at each seam.
    text = re.sub("(?m)^\ufeff+", "", text).rstrip("\n" + DOS_END_OF_FILE)
    # Copied from a chat with its code fence. The lines keep their numbers.
    return "".join(fenced.groups()) if (fenced := FENCED.fullmatch(text)) else text


def line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def _unix(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)

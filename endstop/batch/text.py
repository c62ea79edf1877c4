"""From a file's bytes to its text."""

import json
import re

from endstop.exceptions import ConfigError

FIX = "Save the file as plain text or CSV in UTF-8, or give its encoding"
# A code fence, rich text and a PDF can all be valid UTF-8, and each line of their markup would become a paid run.
MARKUP = ("```", "{\\rtf", "%PDF-")


def decode(data: bytes, encoding: str | None) -> str:
    """The text, with `\\n` for every line end.

    A byte order mark settles the encoding. Nothing else is guessed, because a wrong guess garbles the text silently.
    """
    marked = json.detect_encoding(data)  # It gives these three answers only for a byte order mark.
    encoding = marked.removesuffix("-sig") if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    try:
        text = _unix(data.decode(encoding))
    except LookupError:
        raise ConfigError(f"There is no encoding {encoding!r}. Try one such as cp1252.") from None
    except UnicodeDecodeError as error:
        line = _unix(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ConfigError(
            f"line {line}: The byte {data[error.start]:#04x} isn't {encoding.upper()}. A workbook or an archive can't "
            f"be read. {FIX}, which is cp1252 for Excel's CSV in Western Europe and the Americas."
        ) from None
    # Files that were joined have a byte order mark at each seam, and `copy` on Windows ends them with a Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", text).rstrip("\n\x1a")
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise ConfigError(f"line {line}: There is a NUL byte, so this isn't text. {FIX}, such as utf-16-le.")
    if text.lstrip().startswith(MARKUP):
        raise ConfigError("The file is in a code fence, or is rich text or a PDF. Save its content as plain text.")
    return text


def line_at(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1


def _unix(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)

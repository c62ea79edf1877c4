"""Which reader gets a file. Its bytes decide, since names and stated types are often wrong or missing."""

import re
from functools import partial

from endstop.files.decoding import mail, office, pdfs, rich_text, text
from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import Part, UnusableError, text_part
from endstop.files.kinds import HEADERS, START, kind_of

# Text that is said to be one of these is as a rule an error page, which was saved in place of the file.
NEVER_TEXT = re.compile(r"(\.|^image/|^application/)(png|jpe?g|gif|webp|tiff?|hei[cf]|avif|bmp|pdf|docx|xlsx|pptx)$")
# So many e-mails may be attached to one another.
DEEPEST = 10


def open_file(data: bytes, name: str, allowance: Allowance, said_to_be: str = "", depth: int = 0) -> list[Part]:
    """What a model is shown of a file. Raises `UnusableError`, `MemoryError`, or a decoder's error if it is corrupt."""
    if depth > DEEPEST:
        raise UnusableError(f"It lies within over {DEEPEST} other messages.")
    open_attachment = partial(open_file, allowance=allowance, depth=depth + 1)
    match kind_of(data):
        case "pdf":
            return [pdfs.read(data, allowance)]
        case "zip":
            return office.read_package(data, allowance, open_attachment)
        case "ole" if (kind := office.kind_of_ole(data, allowance)) != "msg":
            return office.read_document(data, kind, allowance, open_attachment)
        case "ole":
            return mail.read_outlook(data, allowance, open_attachment)
        case "rtf":
            return [text_part(rich_text.read(data, allowance))]
        case "mail":
            return mail.read(data, allowance, open_attachment)
        case None if name.lower().endswith(".eml") and HEADERS.match(data[:START]):
            return mail.read(data, allowance, open_attachment)
        case None:
            words = _as_text(data, name, said_to_be, allowance)
            # An editor may have saved an e-mail anew, with a byte order mark or other line ends.
            if kind_of(plain := re.sub(r"\r\n?", "\n", words.lstrip()).encode()) == "mail":
                return mail.read(plain, allowance, open_attachment)
            return [text_part(text.from_html(words, allowance) if text.is_html(words) else words)]
        case picture:
            with allowance.importing(is_extra=False):
                from endstop.files.decoding import pictures

            return pictures.read(data, picture, allowance)


def _as_text(data: bytes, name: str, said_to_be: str, allowance: Allowance) -> str:
    unknown = "It is not a PNG, JPEG or other picture, a PDF, an Office document"
    if claim := next(filter(None, (NEVER_TEXT.search(each.lower()) for each in (said_to_be, name))), None):
        stated = said_to_be if claim[1] != "." else f"a {claim[0]} file"
        page = (
            " It is a web page, so its download may have failed." if text.is_html(data[:500].decode("latin-1")) else ""
        )
        raise UnusableError(f"{unknown} or an e-mail, though it is said to be {stated}.{page}")
    if (words := text.decode(data, allowance)) is None:
        raise UnusableError(f"{unknown}, an e-mail or text. Convert it to one of those.")
    return words

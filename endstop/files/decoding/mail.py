"""An e-mail as text: who wrote it to whom, its body, and its attachments."""

import base64
import email
import email.errors
import email.policy
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message

from endstop.files.decoding import charsets, text
from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.enclosed import Enclosed, Opener
from endstop.files.decoding.parts import Part

SHOWN_HEADERS = ("From", "Reply-To", "To", "Cc", "Bcc", "Date", "Subject")
# In a mailbox file, a line like this begins each message.
NEXT_MESSAGE = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n", re.MULTILINE)
HEADERS = charsets.Headers()


def read(data: bytes, allowance: Allowance, open_file: Opener) -> list[Part]:
    reader = _Reader(allowance, enclosed := Enclosed(open_file, allowance))
    sources = filter(None, NEXT_MESSAGE.split(data)) if NEXT_MESSAGE.match(data) else [data]
    return enclosed.after("\n\n[next message]\n".join(reader.message(_parsed(each)) for each in sources))


def read_outlook(data: bytes, allowance: Allowance, open_file: Opener) -> list[Part]:
    with allowance.importing():
        import oxmsg

    message, enclosed = oxmsg.Message.load(data), Enclosed(open_file, allowance)
    headers = {
        "From": _header(message.sender or ""),
        "Recipients": ", ".join(f"{each.name} <{each.email_address}>" for each in message.recipients),
        "Date": message.sent_date,
        "Subject": message.subject,
    }
    html = None
    with suppress(LookupError, ValueError):  # Its HTML may not be in the encoding that it states.
        html = message.html_body
    body = text.from_html(html, allowance) if html else message.body
    pieces = ["\n".join(f"{name}: {value}" for name, value in headers.items() if value), body or "[No text was found.]"]
    for each in message.attachments:
        if each.file_bytes is None:
            pieces.append("[attachment] is not shown. It is a link or an Outlook item, which must be saved by itself.")
        else:
            pieces.append(enclosed.attachment(each.file_bytes, each.file_name or ""))
    return enclosed.after("\n\n".join(pieces))


class _Reader:
    def __init__(self, allowance: Allowance, enclosed: Enclosed) -> None:
        self._allowance, self._enclosed = allowance, enclosed

    def message(self, message: Message) -> str:
        given = [(name.title(), value) for name, value in message.raw_items()]
        headers = [f"{name}: {_header(value)}" for shown in SHOWN_HEADERS for name, value in given if name == shown]
        return "\n\n".join(filter(None, ["\n".join(headers), *self._pieces(message)]))

    def _pieces(self, part: Message) -> Iterator[str]:
        kind, children = part.get_content_type(), _children(part)
        if coding := str(part.get("Content-Transfer-Encoding", "")).lower().strip(" \t;"):
            part.replace_header("Content-Transfer-Encoding", coding)  # With a space after it, it wouldn't be decoded.
        if kind == "multipart/alternative" and children:
            # They say the same, and the last is the one that a person sees. An invitation's details come beside them.
            bodies = [each for each in children if _is_body(each) or each.is_multipart()]
            readings = ("\n\n".join(self._pieces(each)) for each in reversed(bodies))
            yield next(filter(None, readings), "")
            for each in children:
                yield from () if each in bodies else self._pieces(each)
        elif kind in ("message/rfc822", "message/global") and children:
            inner = children[0]
            if coding == "base64":  # It is forbidden, but common.
                inner = _parsed(base64.b64decode(str(inner.get_payload()) + "=="))
            yield f"[attached message]\n{self.message(inner)}\n[end of attached message]"
        elif kind.startswith("message/") and children:  # Such as the report of a delivery that failed.
            yield from ("\n".join(f"{name}: {_header(value)}" for name, value in each.raw_items()) for each in children)
        elif children:
            for each in children:
                yield from self._pieces(each)
            if any(isinstance(each, email.errors.CloseBoundaryNotFoundDefect) for each in part.defects):
                yield "[This message seems to be cut short.]"
        elif _is_body(part) or kind.startswith("multipart/"):
            words = self._text(part) or ""
            yield (text.from_html(words, self._allowance) if kind == "text/html" else words).strip()
        else:
            stated = _in_stated_encoding(part) if kind.startswith("text/") else None
            data = _content(part) if stated is None else stated.encode(errors="replace")
            yield self._enclosed.attachment(data, part.get_filename() or kind)

    def _text(self, part: Message) -> str | None:
        return _in_stated_encoding(part) or text.decode(_content(part), self._allowance)


def _parsed(data: bytes) -> Message:
    return email.message_from_bytes(data, policy=email.policy.default.clone(header_factory=HEADERS))


def _header(raw: str) -> str:
    """Every header is read as a subject is, since the parser of addresses fails on some that people really have."""
    return str(HEADERS("Subject", " ".join(raw.split())))


def _children(part: Message) -> list[Message]:
    payload = part.get_payload() if part.is_multipart() else []
    return [each for each in payload if isinstance(each, Message)]


def _is_body(part: Message) -> bool:
    is_attached = part.get_content_disposition() == "attachment" or part.get_filename()
    return part.get_content_type() in ("text/plain", "text/html") and not is_attached


def _content(part: Message) -> bytes:
    return content if isinstance(content := part.get_payload(decode=True), bytes) else b""


def _in_stated_encoding(part: Message) -> str | None:
    with suppress(LookupError, ValueError):
        if encoding := part.get_content_charset():
            return _content(part).decode(charsets.meant_by(encoding))
    return None

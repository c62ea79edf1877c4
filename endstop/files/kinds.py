"""What a file says that it is, by its first bytes. This decodes nothing, so it is safe anywhere."""

import re

from endstop.records.files import PDF, MediaType

IMAGES: dict[MediaType, re.Pattern[bytes]] = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def kind_of(data: bytes | bytearray) -> MediaType | None:
    """Images come first, since a PDF may have junk before its mark, and an image may name a PDF in its metadata."""
    for kind, start in IMAGES.items():
        if start.match(data):
            return kind
    return PDF if b"%PDF-" in data[:1024] else None

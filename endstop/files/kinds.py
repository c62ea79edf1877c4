"""What a file says that it is, by its first bytes. This decodes nothing, so it is safe anywhere."""

import re
from typing import Literal

# A picture's kind is Pillow's name for its format. Office's files are ZIP archives today, and were OLE files before.
Kind = Literal["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF", "pdf", "zip", "ole", "rtf", "mail"]

STARTS: dict[Kind, bytes] = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "AVIF": rb"....ftyp(....){0,8}?avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "pdf": rb"%PDF-",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "ole": rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    "rtf": rb"\s*\{\\rtf",
}
# So many bytes are enough to tell a file's kind.
START = 65_536

PDF_HEADER = re.compile(rb"%PDF-\d\.\d[^\r\n]{0,40}[\r\n].{0,400}?\d+\s+\d+\s+obj", re.DOTALL)
HEADERS = re.compile(rb"(?:From .*\n)?(?:[!-9;-~]+:.*\n(?:[ \t].*\n)*)+")
# A note may begin with "From:" and "Subject:" too, but only a mail program writes these.
OF_A_MAIL_PROGRAM = re.compile(rb"^(mime-version|message-id|received):", re.IGNORECASE | re.MULTILINE)


def kind_of(data: bytes | bytearray) -> Kind | None:
    """None for text, and for what can't be read. A PDF may have junk before its header, so that is looked for last."""
    start = bytes(data[:START])
    for kind, pattern in STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            return kind
    if (headers := HEADERS.match(start)) and OF_A_MAIL_PROGRAM.search(headers[0]):
        return "mail"
    return "pdf" if PDF_HEADER.search(start) else None

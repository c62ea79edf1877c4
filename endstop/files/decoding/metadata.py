"""Taking the metadata out of the four formats that models take, with no pixel changed.

Each function keeps only the pieces that it knows a decoder to need. So whatever else a camera or an editor has put in
is gone: EXIF with its location and thumbnail, XMP, IPTC, comments, later frames, and anything after the picture's end.
A file that has none of those comes out as it went in.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

PNG_CHUNKS = {
    b"IHDR",
    b"PLTE",
    b"IDAT",
    b"IEND",
    b"tRNS",
    b"gAMA",
    b"cHRM",
    b"sRGB",
    b"cICP",
    b"sBIT",
    b"bKGD",
    b"pHYs",
}
WEBP_CHUNKS = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
# The bits by which a WebP says that it has a colour profile, EXIF and XMP.
WEBP_FLAGS = 0x20 | 0x08 | 0x04
LARGEST_PROFILE = 5_000_000
# Within a JPEG's pixels, 0xFF is followed only by a zero or a restart mark.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")


@dataclass
class Stripped:
    """The picture alone, and the two things that were taken out which change how it looks."""

    data: bytes
    exif: bytes = b""
    profile: bytes = b""


def _jpeg(data: bytes) -> Stripped:
    kept, exif, profile, at, is_in_pixels = [data[:2]], b"", b"", 2, False
    while found := JPEG_MARKER.search(data, at):
        start, marker = found.start(), found[0][1]
        if is_in_pixels:
            kept.append(data[at:start])
        if marker == 0xD9:
            return Stripped(b"".join([*kept, found[0]]), exif, profile)
        at, is_in_pixels = start + 2 + int.from_bytes(data[start + 2 : start + 4]), marker == 0xDA
        content = data[start + 4 : at]
        if marker == 0xE0 and content.startswith(b"JFIF\0"):  # Its last two bytes are the sides of a thumbnail.
            kept.append(b"\xff\xe0\0\x10" + content[:12].ljust(14, b"\0"))
        elif marker == 0xE1 and content.startswith(b"Exif\0"):
            exif = exif or content
        elif marker == 0xE2 and content.startswith(b"ICC_PROFILE\0"):
            profile += content[14:]
        elif marker < 0xE0 or (marker == 0xEE and content.startswith(b"Adobe")):  # That one names the colour space.
            kept.append(data[start:at])
    return Stripped(b"".join([*kept, data[at:]]), exif, profile)  # It has no end. The decoder says whether it is whole.


def _png(data: bytes) -> Stripped:
    kept, exif, profile, at, name = [data[:8]], b"", b"", 8, b""
    while at < len(data) and name != b"IEND":
        name, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        if name in PNG_CHUNKS:
            kept.append(data[at:end])
        elif name == b"eXIf":
            exif = data[at + 8 : end - 4]
        elif name == b"iCCP":
            with suppress(zlib.error):
                profile = zlib.decompressobj().decompress(data[at + 8 : end].partition(b"\0")[2][1:], LARGEST_PROFILE)
        at = end
    return Stripped(b"".join(kept), exif, profile)


def _gif(data: bytes) -> Stripped:
    def palette(flags: int) -> int:
        return 3 * 2 ** (1 + (flags & 7)) if flags & 0x80 else 0

    def after_blocks(at: int) -> int:
        while data[at]:
            at += 1 + data[at]
        return at + 1

    try:
        kept = [data[: (at := 13 + palette(data[10]))]]
        while data[at] != 0x2C:
            end = after_blocks(at + 2) if data[at] == 0x21 else at + 1
            if data[at : at + 2] == b"\x21\xf9":  # It says which colour is transparent.
                kept.append(data[at:end])
            at = end
        return Stripped(b"".join([*kept, data[at : after_blocks(at + 11 + palette(data[at + 9]))], b"\x3b"]))
    except IndexError:
        raise ValueError("it ends before its first picture does") from None


def _webp(data: bytes) -> Stripped:
    kept, others = [], {}
    for name, content in webp_chunks(data):
        if name == b"VP8X":
            content = bytes([content[0] & ~WEBP_FLAGS]) + content[1:]
        if name in WEBP_CHUNKS:
            kept += [name, len(content).to_bytes(4, "little"), content, bytes(len(content) % 2)]
        else:
            others[name] = content
        if name == b"ANMF":
            break
    head = b"RIFF" + (4 + sum(map(len, kept))).to_bytes(4, "little") + b"WEBP"
    return Stripped(b"".join([head, *kept]), others.get(b"EXIF", b""), others.get(b"ICCP", b""))


def webp_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at, end = 12, 8 + int.from_bytes(data[4:8], "little")
    if end > len(data):
        raise ValueError("it is shorter than its header says")
    while at + 8 <= end:
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        yield data[at : at + 4], data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2


STRIPPERS: dict[str, Callable[[bytes], Stripped]] = {"JPEG": _jpeg, "PNG": _png, "GIF": _gif, "WEBP": _webp}

"""Small files that take much memory or time to open. They are put together by hand, since making them would too."""

import io
import struct
import zlib

from PIL import Image

SIDE = 8_000
CATALOG = b"<< /Type /Catalog /Pages 2 0 R >>"
PAGE = b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 9 9] >>"


def _chunk(name, data):
    return name + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2)


def _blank_frame(side):
    """A picture of one colour has the same few bytes after its header, whatever its size."""
    Image.new("RGB", (1, 1)).save(saved := io.BytesIO(), "WEBP", lossless=True)
    (length,), data = struct.unpack("<I", saved.getvalue()[16:20]), saved.getvalue()[20:]
    return _chunk(b"VP8L", b"\x2f" + struct.pack("<I", (side - 1) | (side - 1) << 14) + data[5:length])


def blank_webp(side=SIDE):
    return _chunk(b"RIFF", b"WEBP" + _blank_frame(side))


def animated_webp(frames, side=SIDE):
    sides = (side - 1).to_bytes(3, "little") * 2
    frame = _chunk(b"ANMF", bytes(6) + sides + b"\x64\0\0\0" + _blank_frame(side))
    head = _chunk(b"VP8X", b"\x02\0\0\0" + sides) + _chunk(b"ANIM", bytes(6))
    return _chunk(b"RIFF", b"WEBP" + head + frame * frames)


def animated_gif(frames, side=SIDE):
    """Each frame has one pixel, and clears the whole screen."""
    head = b"GIF89a" + struct.pack("<HH", side, side) + b"\x80\0\0" + bytes(6)
    frame = b"\x21\xf9\x04\x08\0\0\0\0" + b"\x2c" + struct.pack("<4H", 0, 0, 1, 1) + b"\0\x02\x02\x44\x01\0"
    return head + frame * frames + b"\x3b"


def progressive_jpeg(side, repeats=0):
    """Its decoder goes over every pixel for each scan, and the last scan comes `repeats` more times."""
    Image.new("RGB", (side, side)).save(saved := io.BytesIO(), "JPEG", progressive=True, subsampling=0)
    data = saved.getvalue()[:-2]
    return data + data[data.rindex(b"\xff\xda") :] * repeats + b"\xff\xd9"


def _pdf(objects):
    body, table = bytearray(b"%PDF-1.5\n"), [b"0000000000 65535 f \n"]
    for number, each in enumerate(objects, 1):
        table.append(b"%010d 00000 n \n" % len(body))
        body += b"%d 0 obj\n%s\nendobj\n" % (number, each)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(table), len(body))
    return bytes(body) + b"xref\n0 %d\n" % len(table) + b"".join(table) + trailer


def _packed_pdf(objects, in_a_stream=200):
    """With its objects in compressed streams, as most programs write them."""
    body, packed, plain = bytearray(b"%PDF-1.5\n"), [(0, 0, 0)], []

    def add_stream(entries, data):
        plain.append((1, len(body), 0))
        data = zlib.compress(data)
        head = b"%d 0 obj\n<< %s /Filter /FlateDecode /Length %d >>" % (len(objects) + len(plain), entries, len(data))
        body.extend(head + b"\nstream\n" + data + b"\nendstream\nendobj\n")

    for start in range(0, len(objects), in_a_stream):
        group, index, at = objects[start : start + in_a_stream], b"", 0
        for place, each in enumerate(group):
            packed.append((2, len(objects) + len(plain) + 1, place))
            index, at = index + b"%d %d " % (start + place + 1, at), at + len(each) + 1
        add_stream(b"/Type /ObjStm /N %d /First %d" % (len(group), len(index)), index + b"\n".join(group))
    rows = [*packed, *plain, (1, table_at := len(body), 0)]
    table = b"".join(struct.pack(">BIH", *row) for row in rows)
    add_stream(b"/Type /XRef /W [1 4 2] /Size %d /Root 1 0 R" % len(rows), table)
    return bytes(body) + b"startxref\n%d\n%%%%EOF\n" % table_at


def _node(kids, count):
    return b"<< /Type /Pages /Count %d /Kids [%s] >>" % (count, b" ".join(b"%d 0 R" % kid for kid in kids))


def long_pdf(pages, *, stated=None, is_packed=False):
    return (_packed_pdf if is_packed else _pdf)([CATALOG, _node(range(3, 3 + pages), stated or pages), *[PAGE] * pages])


def doubling_pdf(levels=40, leaf=PAGE):
    """Each node lists the next one twice, and all say that they have one page."""
    return _pdf([CATALOG, *(_node([number + 1] * 2, 1) for number in range(2, 2 + levels)), leaf])


def expanding_pdf(size=60_000_000):
    """Its one page is packed beside a list that unpacks to this size."""
    return _packed_pdf([CATALOG, _node([3], 1), PAGE, b"[" + (b"[" + b"0 " * 999 + b"]") * (size // 2_000) + b"]"])

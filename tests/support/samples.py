"""Small pictures and documents."""

import io
import random
import struct
import zipfile
from email.message import EmailMessage

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import ContentStream


def image(shade=0, size=(30, 25), format="PNG", noise=False):
    """Noise doesn't compress, so such an image takes three bytes a pixel."""
    pixels = random.Random(shade).randbytes(3 * size[0] * size[1]) if noise else None
    picture = Image.frombytes("RGB", size, pixels) if pixels else Image.new("RGB", size, (shade, 0, 0))
    picture.save(saved := io.BytesIO(), format, compress_level=0 if noise else 6)
    return saved.getvalue()


def pdf(pages=1, ballast=0, password=None):
    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    if ballast:
        writer.add_attachment("ballast", random.randbytes(ballast))
    if password:
        writer.encrypt(password)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def locked_pdf(algorithm, pages=1):
    """It opens with no password, and is locked only against editing. Each page has some text."""
    writer = PdfWriter()
    for _ in range(pages):
        (content := ContentStream(None, writer)).set_data(b"BT (Balance: 12) Tj ET")
        writer.add_blank_page(100, 100).replace_contents(content)
    writer.encrypt(user_password="", owner_password="the-bank", permissions_flag=0, algorithm=algorithm)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def archive(entries):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as out:
        for name, content in entries.items():
            out.writestr(name, content)
    return saved.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def word(body, picture=None, **parts):
    """`parts` are such as `header` and `footnotes`, each with the XML within its root. Each one's id is its name."""
    schemas = "http://schemas.openxmlformats.org"
    relation = f"{schemas}/officeDocument/2006/relationships"
    spaces = {"w": "wordprocessingml/2006/main", "r": "officeDocument/2006/relationships"}
    spaces |= {"wp": "drawingml/2006/wordprocessingDrawing", "a": "drawingml/2006/main"}
    spaces = " ".join(f'xmlns:{name}="{schemas}/{path}"' for name, path in spaces.items())

    def relations(targets):
        listed = "".join(
            f'<Relationship Id="{id}" Type="{relation}/{id}" Target="{to}"/>' for id, to in targets.items()
        )
        return f'<Relationships xmlns="{schemas}/package/2006/relationships">{listed}</Relationships>'

    roots = {name: {"header": "hdr", "footer": "ftr"}.get(name, name) for name in parts}
    entries = {f"word/{name}.xml": f"<w:{root} {spaces}>{parts[name]}</w:{root}>" for name, root in roots.items()}
    targets = {name: f"{name}.xml" for name in parts}
    if picture:
        entries["word/media/1.png"], targets["image"] = picture, "media/1.png"
        body += (
            '<w:p><w:r><w:drawing><wp:inline><wp:extent cx="9" cy="9"/><a:graphic><a:graphicData>'
            f'<pic:pic xmlns:pic="{schemas}/drawingml/2006/picture"><pic:blipFill><a:blip r:embed="image"/>'
            "</pic:blipFill></pic:pic></a:graphicData></a:graphic></wp:inline></w:drawing></w:r></w:p>"
        )
    edges = "".join(f'<w:{name}Reference w:type="default" r:id="{name}"/>' for name in {"header", "footer"} & {*parts})
    body += f"<w:sectPr>{edges}</w:sectPr>"
    main = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    return archive(
        {
            "[Content_Types].xml": f'<Types xmlns="{schemas}/package/2006/content-types">'
            f'<Override PartName="/word/document.xml" ContentType="{main}"/></Types>',
            "_rels/.rels": relations({"officeDocument": "word/document.xml"}),
            "word/_rels/document.xml.rels": relations(targets),
            "word/document.xml": f"<w:document {spaces}><w:body>{body}</w:body></w:document>",
            **entries,
        }
    )


def mail(body="See the attachments.", subject="Invoice", **attachments):
    """An attachment's name has an underscore for its dot."""
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "Zoë <zoe@example.com>", "desk@example.com", subject
    message.set_content(body)
    for name, data in attachments.items():
        kind = {} if isinstance(data, EmailMessage) else {"maintype": "application", "subtype": "octet-stream"}
        message.add_attachment(data, filename=name.replace("_", "."), **kind)
    return message


def compound_file(tree):
    """A small OLE file, as Outlook and old versions of Office write. A dict is a folder, and bytes are a stream."""
    end, nothing, entries, small, chains = 0xFFFFFFFE, 0xFFFFFFFF, [], bytearray(), []

    def chain(start, count):
        return [*range(start + 1, start + count), end]

    def add(name, content):
        entries.append(entry := {"name": name, "kind": 1, "next": nothing, "child": nothing, "start": end, "size": 0})
        number = len(entries) - 1
        if isinstance(content, dict):
            for child in [add(*each) for each in content.items()]:
                entries[child]["next"], entry["child"] = entry["child"], child
        else:
            count = -(-len(content) // 64)
            entry.update(kind=2, start=len(chains), size=len(content))
            chains.extend(chain(len(chains), count))
            small.extend(content.ljust(64 * count, b"\0"))
        return number

    def table(numbers):
        return struct.pack("<128I", *numbers, *[nothing] * (128 - len(numbers)))

    add("Root Entry", tree)
    for_streams, for_entries = -(-len(small) // 512), -(-len(entries) // 4)
    entries[0].update(kind=5, start=2, size=len(small))
    listing = b"".join(
        struct.pack("<64sHBB", each["name"].encode("utf-16-le"), 2 * len(each["name"]) + 2, each["kind"], 1)
        + struct.pack("<3I36xIQ", nothing, each["next"], each["child"], each["start"], each["size"])
        for each in entries
    )
    head = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack("<16x5H10x", 0x3E, 3, 0xFFFE, 9, 6)
    head += struct.pack("<9I", 1, 2 + for_streams, 0, 4096, 1, 1, end, 0, 0)
    sectors = table([0xFFFFFFFD, end, *chain(2, for_streams), *chain(2 + for_streams, for_entries)])
    rest = bytes(small).ljust(512 * for_streams, b"\0") + listing.ljust(512 * for_entries, b"\0")
    return head.ljust(512, b"\xff") + sectors + table(chains) + rest

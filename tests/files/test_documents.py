"""PDFs, Office documents, text and e-mail as people have them are read, or are refused with the true cause."""

import base64
import io
import re
import struct
import sys
import zipfile
from datetime import date, datetime
from pathlib import Path

import office_oxide
import openpyxl
import pytest
from openpyxl.comments import Comment
from pypdf import PdfReader

from endstop import ConfigError, File
from endstop.files.file import fitted
from endstop.files.inspection import inspect
from tests.support.samples import archive, compound_file, image, locked_pdf, mail, paragraph, pdf, word

PNG, PDF = image(1), pdf()
SAVED = Path(__file__).with_name("saved")


async def read(data, name="x"):
    """The text, and the other parts by name."""
    first, *rest = await fitted(File(data=data, name=name))
    assert (first.ref.media_type, first.ref.name) == ("text/plain", name)
    return first.data.decode(), {part.ref.name: part.data for part in rest}


@pytest.mark.parametrize("algorithm", ["RC4-40", "RC4-128", "AES-128", "AES-256"])
async def test_a_pdf_that_is_locked_only_against_editing_is_read(algorithm):
    [part] = await fitted(File(data=locked_pdf(algorithm, pages=2)))
    reader = PdfReader(io.BytesIO(part.data), strict=True)
    assert (reader.is_encrypted, part.ref.pages) == (False, 2)
    assert b"Balance: 12" in reader.pages[1].get_contents().get_data()


@pytest.mark.parametrize("junk", [b"\xef\xbb\xbf", b"HTTP/1.1 200 OK\r\nServer: x\r\n\r\n", b"\0" * 5_000])
async def test_junk_before_a_pdfs_header_is_dropped(junk):
    assert [part.data for part in await fitted(File(data=junk + PDF))] == [PDF]


async def test_a_pdf_whose_offsets_count_the_junk_is_rewritten():
    shifted = PDF.replace(b"%PDF-1.3\n%\xe2\xe3\xcf\xd3\n", b"junk\n\n%PDF-1.3\n")
    [part] = await fitted(File(data=shifted))
    assert shifted != PDF and len(PdfReader(io.BytesIO(part.data), strict=True).pages) == 1


async def test_word_keeps_its_tables_headers_notes_changes_and_pictures():
    cells = "".join(f"<w:tr><w:tc>{paragraph(a)}</w:tc><w:tc>{paragraph(b)}</w:tc></w:tr>" for a, b in ("ab", "cd"))
    body = (
        '<w:p><w:r><w:t xml:space="preserve">Pay 2 * &lt;x&gt; in </w:t></w:r>'
        '<w:del w:id="1"><w:r><w:delText>30</w:delText></w:r></w:del><w:ins w:id="2"><w:r><w:t>14</w:t></w:r></w:ins>'
        f'<w:r><w:footnoteReference w:id="2"/></w:r></w:p><w:tbl>{cells}</w:tbl>'
    )
    notes = f'<w:footnote w:id="2">{paragraph("Working days.")}</w:footnote>'
    text, others = await read(word(body, PNG, header=paragraph("Draft"), footer=paragraph("Acme"), footnotes=notes))
    for piece in ("tracked changes", "Draft", "Acme", "Pay 2 * <x> in 14[footnote 2]", "| c | d |", "[picture 1]"):
        assert piece in text
    assert "[footnote 2]: Working days." in " ".join(text.split())
    assert ("30" in text, others) == (False, {"x: picture 1": PNG})


async def test_powerpoint_has_each_slides_title_and_text(tmp_path):
    office_oxide.create_from_markdown("# Plan\n\n- Ship in March\n\n# Risks\n\nNone yet.", "pptx", str(tmp_path / "a"))
    text, _ = await read((tmp_path / "a").read_bytes())
    assert re.search("Plan.*Ship in March.*Risks.*None yet", text, re.DOTALL)


def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["Due, at", date(2026, 3, 4), datetime(2026, 3, 4, 9, 30), True])
    sheet.append([0.256, 123, 0.1 + 0.2, "=A2*2"])
    sheet["A2"].number_format, sheet["B2"].number_format, sheet["C2"].number_format = "0%", "00000", "0.0 [$€-407]"
    sheet["A5"], sheet.row_dimensions[5].hidden, sheet.column_dimensions["B"].hidden = "Old", True, True
    sheet["A5"].comment = Comment("Ask first.", "")
    sheet["Z1000000"].number_format = "0%"
    for number in range(40):
        book.create_sheet(f"Week {number}")["A1"] = number
    book["Week 39"].sheet_state = "hidden"
    book.save(out := io.BytesIO())
    return out.getvalue()


async def test_excel_keeps_its_dates_formulas_sheets_and_what_is_hidden():
    text, _ = await read(data := workbook())
    assert text.splitlines()[:5] == [
        "## Sheet: Sheet",
        "row,A,B (hidden),C,D",
        '1,"Due, at",2026-03-04,2026-03-04 09:30:00,TRUE',
        "2,25.6%,00123,0.3 €,=A2*2",
        "5 (hidden),Old [comment: Ask first.],,,",
    ]
    assert text.endswith("## Sheet: Week 39 (hidden)\nrow,A\n1,39")
    package = zipfile.ZipFile(io.BytesIO(data))
    entries = {name: package.read(name).replace(b"</f>", b"</f><v>0.512</v>") for name in package.namelist()}
    assert ",0.512 (=A2*2)" in (await read(archive(entries)))[0]
    assert "| Due | 2026-03-04 | 12.5 |" in (await read((SAVED / "old.xls").read_bytes()))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
async def test_text_is_the_same_in_every_encoding(encoding):
    for text in ("name,total\nJosé,£5", "Name;Preis\nMüller;12,50 €", "Total: 5 €", "It\u2019s “fine”", "BMW città è"):
        assert await read(text.replace("\n", "\r\n").encode(encoding), "a.csv") == (text, {})


@pytest.mark.parametrize(
    ("data", "name", "text"),
    [
        ("Привет, как дела? Счёт оплачен".encode("cp1251"), "a.txt", "Привет, как дела? Счёт оплачен"),
        ("請求書の合計金額です".encode("cp932"), "a.txt", "請求書の合計金額です"),
        (b"A PDF begins with %PDF-1.4.", "notes", "A PDF begins with %PDF-1.4."),
        (b"From: me\nSubject: milk\nWhen: now\n", "a.txt", "From: me\nSubject: milk\nWhen: now"),
        (rb"{\rtf1\ansi caf\'e9\par 12}", "letter.doc", "café\n12"),
        (b"<html><style>p{}</style><table><tr><th>a</th></tr></table>", "export.xls", "| a |"),
        (b"<html>" + b"<p>Line" * 2_000, "a.html", "Line\nLine"),
        (word(paragraph("Renamed.")), "scan.pdf", "Renamed."),
    ],
)
async def test_the_bytes_decide_how_a_document_is_read(data, name, text):
    assert (await read(data, name))[0].startswith(text)


async def test_an_email_has_its_body_nested_messages_and_attachments():
    inner = mail("The first quote.", "Quote", quote_pdf=locked_pdf("AES-256"), photo_png=image(2))
    message = mail("View this in a browser.", "Rechnung für März")
    html = '<style>p{}</style><p>Total: <b>12 €</b><img src="data:image/png;base64,QUJDQUJD"></p>'
    message.add_alternative(html, subtype="html", charset="cp1252")
    message.add_attachment(inner)
    enclosed = {"photo.png": PNG, "terms.docx": word(paragraph("Net 14.")), "cut.pdf": PDF[:200]}
    for name, data in (enclosed | {"all.zip": archive({"a": "b"}), "rows.csv": "José,£5".encode("cp1252")}).items():
        message.add_attachment(data, maintype="application", subtype="octet-stream", filename=name)
    text, others = await read(bytes(message), "m")
    assert text.startswith(
        "From: Zoë <zoe@example.com>\nTo: desk@example.com\nSubject: Rechnung für März\n\nTotal: **12 €**"
    )
    for piece in ("[attached message]", "The first quote.", "[attachment: terms.docx]\nNet 14.", "José,£5"):
        assert piece in text
    assert "[attachment: cut.pdf] is not shown. It is corrupt" in text and "all.zip] is not shown. It is a ZIP" in text
    assert not any(piece in text for piece in ("browser", "p{}", "QUJD"))
    assert list(others) == ["m: quote.pdf", "m: photo.png", "m: photo.png (2)"] and others["m: photo.png (2)"] == PNG
    for old, new in [(b"\n", b"\r\n"), (b": base64\n", b": BASE64 \n")]:
        assert (await read(bytes(message).replace(old, new), "m"))[0] == text
    for again in (b"\xef\xbb\xbf" + bytes(inner), bytes(inner).replace(b"\n", b"\r")):
        assert await read(again) == await read(bytes(inner))


@pytest.mark.parametrize(
    ("source", "pieces"),
    [
        (b"From: a@[\nTo: <>;:\nSubject: Gr\xc3\xbc\xc3\x9fe\n\nCaf\xe9 \x80 5", ["a@[", "Grüße", "Café € 5"]),
        (b"From: a\nContent-Type: text/plain; charset=nonsense\n\nCaf\xc3\xa9", ["Café"]),
        (b"From: a\nContent-Type: text/plain; charset=iso-8859-1\n\n\x805", ["€5"]),
        (b"From: a\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\nHalf", ["Half", "cut short"]),
        (
            b"Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"
            + base64.b64encode(bytes(mail("In."))),
            ["Subject: Invoice", "In."],
        ),
        (b"".join(b"From a Mon Jan  4 10:00:00 2027\n" + bytes(mail(n, a_png=PNG)) for n in "12"), ["\n1\n", "\n2\n"]),
    ],
    ids=["raw headers", "unknown encoding", "wrong encoding", "cut", "encoded message", "mailbox"],
)
async def test_an_email_that_breaks_the_rules_is_still_read(source, pieces):
    text, _ = await read(source, "a.eml")
    assert [piece for piece in pieces if piece not in text] == []


async def test_an_email_with_too_many_attachments_names_those_that_are_left_out():
    text, others = await read(bytes(mail(**{f"p{shade}_png": image(shade) for shade in range(101)})))
    assert (len(others), "[attachment: p100.png] is not shown. There is no room" in text) == (99, True)


async def test_an_outlook_message_is_read():
    def folder(head, properties):
        streams = {f"__substg1.0_{tag:08X}": value for tag, value in properties.items()}
        listed = b"".join(struct.pack("<IIQ", tag, 0, len(value)) for tag, value in properties.items())
        return streams | {"__properties_version1.0": bytes(head) + listed}

    texts = {0x0037001F: "Invoice", 0x1000001F: "Total: 12 €", 0x0C1F001F: "zoe@example.com"}
    attachment = folder(8, {0x3707001F: "a.png".encode("utf-16-le"), 0x37010102: PNG})
    root = folder(32, {tag: text.encode("utf-16-le") for tag, text in texts.items()})
    assert await read(compound_file(root | {"__attach_version1.0_#00000000": attachment})) == (
        "From: <zoe@example.com>\nSubject: Invoice\n\nTotal: 12 €\n\n[attachment: a.png]",
        {"x: a.png": PNG},
    )


def stating(size, data):
    """A package whose last entry says that it unpacks to this size."""
    at = data.rindex(b"PK\x01\x02") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


@pytest.mark.parametrize(
    ("make", "name", "cause"),
    [
        (lambda: pdf(password="x"), "a", "encrypted, and needs a password"),
        (lambda: compound_file({"EncryptedPackage": b"x"}), "a.docx", "encrypted, and needs a password"),
        (lambda: compound_file({"Catalog": b"x"}), "a", "not of Word, Excel"),
        (lambda: compound_file({"WordDocument": b"x"}), "a.doc", "corrupt"),
        (lambda: word(paragraph("a"))[:-40], "a.docx", "corrupt or cut short.*its end is missing"),
        (lambda: word(paragraph("a") + "<w:p><w:r></w:p>" + paragraph("b")), "a", "corrupt.*mismatched tag"),
        (lambda: archive({"a.pdf": PDF}), "a", "ZIP archive"),
        (lambda: archive({"mimetype": "x"}), "a.odt", "OpenDocument"),
        (lambda: stating(4_000_000_000, word("")), "a", "unpacks to over"),
        (lambda: stating(90_000_000, archive({"[Content_Types].xml": "", "xl/worksheets/a.xml": ""})), "a", "cells"),
        (lambda: b"<!DOCTYPE html><title>Sign in</title>", "a.pdf", "said to be a .pdf file. It is a web page"),
        (lambda: b"\0\0\0\x18ftypmp42" + bytes(range(256)), "a", "not a PNG.*or text"),
        (lambda: b"word " * 900_000, "a.txt", "more than a model can read"),
    ],
)
async def test_what_cant_be_read_is_refused_with_its_cause(make, name, cause):
    with pytest.raises(ConfigError, match=cause):
        await read(make(), name)


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert (
        "pip install '.[documents]'" in inspect(b"a,b", {"limits": "none", "name": "a", "said_to_be": ""})["unusable"]
    )

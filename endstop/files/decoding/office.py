"""Office's files: which one a file is, and Word and PowerPoint as Markdown with their pictures."""

import base64
import io
import re
import zipfile
from typing import Literal
from xml.parsers import expat

from endstop.files.decoding import notation, workbooks
from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.enclosed import Enclosed, Opener
from endstop.files.decoding.parts import Part, UnusableError

Format = Literal["docx", "pptx", "doc", "xls", "ppt"]

# A package is refused by its table of contents, before anything is unpacked, if it states more than this.
MOST_UNPACKED, MOST_ENTRIES = 150_000_000, 10_000
MOST_XML = 50_000_000
LOCKED = "It is encrypted, and needs a password. Save a copy without one."
# The stream that each kind of OLE file has.
STREAMS: dict[str, Format | Literal["msg"]] = {
    "WordDocument": "doc",
    "Workbook": "xls",
    "Book": "xls",
    "PowerPoint Document": "ppt",
    "__properties_version1.0": "msg",
}

WORDS_XML = re.compile(r"word/(document|footnotes|endnotes|comments|header|footer)\d*\.xml")
PICTURE = re.compile(r"\[image-base64:([A-Za-z0-9+/=]*)\]")
# Only a table's bars need their backslash. Elsewhere a model would copy it into its answer.
ESCAPED = re.compile(r"\\([\\*_<>\[\]#~`&!+.()=-])")
TRACKED = re.compile(rb"<w:(ins|del|moveFrom|moveTo) ")
NOTE_REFERENCE = re.compile(rb'<w:(footnote|endnote)Reference [^>]*?w:id="(\d+)"[^>]*/>')
NOTE = re.compile(rb'<w:(footnote|endnote) (?![^>]*w:type=)[^>]*?w:id="(\d+)"[^>/]*>')


def read_package(data: bytes, allowance: Allowance, open_file: Opener) -> list[Part]:
    allowance.need_process()
    try:
        package = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:
        raise ValueError("it begins like an Office document or a ZIP archive, but its end is missing") from None
    entries, names = package.infolist(), set(package.namelist())
    if "mimetype" in names:
        raise UnusableError("It is an OpenDocument file or an e-book. Save it as a Word or Excel file, or a PDF.")
    if any(name.endswith(".iwa") for name in names):
        raise UnusableError("It is a file of Pages, Numbers or Keynote. Export it as a Word or Excel file, or a PDF.")
    if "xl/workbook.bin" in names:
        raise UnusableError("It is a binary Excel workbook (.xlsb). Save it as .xlsx.")
    folders = {name.partition("/")[0] for name in names} if "[Content_Types].xml" in names else set()
    if not folders & {"word", "xl", "ppt"}:
        raise UnusableError("It is a ZIP archive. Unpack it, and give the files that are in it.")
    if sum(entry.file_size for entry in entries) > MOST_UNPACKED or len(entries) > MOST_ENTRIES:
        raise UnusableError(f"It unpacks to over {MOST_UNPACKED:,} bytes, or over {MOST_ENTRIES:,} files.")
    if "xl" in folders:
        return workbooks.read(data, package, allowance, open_file)
    _check_xml(package)
    if "ppt" in folders:
        return read_document(data, "pptx", allowance, open_file)
    has_changes = "word/document.xml" in names and TRACKED.search(package.read("word/document.xml"))
    preface = "[This document has tracked changes. It is shown as if all were accepted.]\n\n" if has_changes else ""
    has_notes = names & {"word/footnotes.xml", "word/endnotes.xml"}
    if has_notes or any(notation.has_any(package.read(name)) for name in names if WORDS_XML.fullmatch(name)):
        data = _made_plain(package)
    return read_document(data, "docx", allowance, open_file, preface)


def kind_of_ole(data: bytes, allowance: Allowance) -> Format | Literal["msg"]:
    allowance.need_process()
    with allowance.importing():
        import olefile

    with olefile.OleFileIO(io.BytesIO(data)) as file:
        if file.exists("EncryptedPackage"):
            raise UnusableError(LOCKED)
        if kind := next((kind for stream, kind in STREAMS.items() if file.exists(stream)), None):
            return kind
    raise UnusableError("It is one of Windows' compound files, but not of Word, Excel, PowerPoint or Outlook.")


def read_document(data: bytes, kind: Format, allowance: Allowance, open_file: Opener, preface: str = "") -> list[Part]:
    with allowance.importing():
        import office_oxide

    try:
        markdown = office_oxide.Document.from_bytes(data, kind).to_markdown_with_images()
    except office_oxide.OfficeOxideError as error:
        if re.search("encrypt|password", str(error), re.IGNORECASE):
            raise UnusableError(LOCKED) from None
        raise
    enclosed = Enclosed(open_file, allowance)
    markdown = PICTURE.sub(lambda found: enclosed.picture(base64.b64decode(found[1])), markdown)
    return enclosed.after(preface + ESCAPED.sub(r"\1", markdown))


def _check_xml(package: zipfile.ZipFile) -> None:
    """The library stops at the first fault in a document, and gives the text up to there as if it were all."""
    entries = [entry for entry in package.infolist() if re.fullmatch(r"(word|ppt/slides)/[^/]+\.xml", entry.filename)]
    if sum(entry.file_size for entry in entries) > MOST_XML:
        raise UnusableError(f"Its text unpacks to over {MOST_XML:,} bytes. Split it.")
    for entry in entries:
        expat.ParserCreate().Parse(package.read(entry), True)


def _made_plain(package: zipfile.ZipFile) -> bytes:
    """With its notation as text, and its notes numbered. The library doesn't tell which sentence a note belongs to."""
    with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as out:
        for name in dict.fromkeys(package.namelist()):
            content = package.read(name)
            if WORDS_XML.fullmatch(name):
                content = notation.in_plain_text(content)
            if re.fullmatch(r"word/(document|footnotes|endnotes)\.xml", name):
                content = NOTE_REFERENCE.sub(rb"\g<0><w:t>[\1 \2]</w:t>", content)
                content = NOTE.sub(rb"\g<0><w:p><w:r><w:t>[\1 \2]:</w:t></w:r></w:p>", content)
            out.writestr(name, content)
    return rewritten.getvalue()

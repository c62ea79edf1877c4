"""A PDF is checked and its pages are counted. It is rewritten only if a provider would refuse it as it is."""

import contextlib
import io
import re
from typing import TYPE_CHECKING, Any

from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import PDF, Part, UnusableError

if TYPE_CHECKING:
    from pypdf import PdfReader

MOST_PAGES = 600
# A tree of that many pages has no use for more entries than this, even with a node for each page.
MOST_TREE_ENTRIES = 10 * MOST_PAGES
# Only the streams that hold a PDF's structure are unpacked. Each may take this, and so many times the file's size.
STREAM_BYTES, STREAM_GROWTH = 1_000_000, 10
PAGE_COUNT = re.compile(rb"/Count\s+(\d{1,12})\s*[/>]")


def read(given: bytes, allowance: Allowance) -> Part:
    with allowance.importing(is_extra=False):
        import pypdf
        from pypdf.errors import DependencyError, LimitReachedError

    data = given[given.index(b"%PDF-") :]
    unpacked = STREAM_BYTES + STREAM_GROWTH * len(data)
    limits = {f"{name}_maximum_output_length": unpacked for name in ("zlib", "lzw", "run_length")}
    with pypdf.apply_configuration(**limits):  # type: ignore[arg-type,unused-ignore]
        try:
            _check_count(stated := _stated_pages(data), may_be_none=True)
            reader = _unlocked(data)
            _check_tree(reader)
            _check_count(pages := len(reader.pages))
            # If its offsets counted the junk before its header, they are all wrong now, and no strict reader opens it.
            if reader.is_encrypted or (len(data) < len(given) and not stated):
                pypdf.PdfWriter(clone_from=reader, keep_initial_header=True).write(rewritten := io.BytesIO())
                data = rewritten.getvalue()
        except LimitReachedError as error:
            raise UnusableError(f"Its structure expands too far: {error}") from None
        except DependencyError as error:
            raise UnusableError(f"It is encrypted, and a package is missing: {error}") from None
    return Part(PDF, data, pages=pages)


def _unlocked(data: bytes) -> "PdfReader":
    """A PDF that is locked only against editing or printing is encrypted too, with an empty password."""
    import pypdf

    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
    except NotImplementedError:
        raise UnusableError("It is encrypted with a certificate or a rights manager. Print it to a new PDF.") from None
    if reader.is_encrypted and not reader.decrypt(""):
        raise UnusableError("It is encrypted, and needs a password. Open it, and save or print a copy without one.")
    return reader


def _check_count(pages: int, *, may_be_none: bool = False) -> None:
    if pages > MOST_PAGES or not (pages or may_be_none):
        raise UnusableError(f"It has {pages:,} pages, and a PDF may have 1 to {MOST_PAGES}.")


def _stated_pages(data: bytes) -> int:
    """How many pages the PDF says that it has, or 0 if that can't be learnt quickly.

    A strict reader doesn't visit every object first. And the root of the page tree is searched and not parsed, since
    it may list each page.
    """
    import pypdf

    with contextlib.suppress(Exception):
        reader: Any = pypdf.PdfReader(io.BytesIO(data), strict=True)
        root = reader.root_object.raw_get("/Pages")
        if root.idnum in reader.xref_objStm:
            packed = reader.get_object(reader.xref_objStm[root.idnum][0])
            text, first = packed.get_data(), packed["/First"]
            index = list(map(int, text[:first].split()))
            start = index[1::2][index[::2].index(root.idnum)]
            end = min((each for each in index[1::2] if each > start), default=len(text))
            source = text[first + start : first + end]
        else:
            start = reader.xref[root.generation][root.idnum]
            source = data[start : data.index(b"endobj", start)]
        [count] = PAGE_COUNT.findall(source)
        return int(count)
    return 0


def _check_tree(reader: "PdfReader") -> None:
    """The stated count may be false, and a small tree can list one branch many times. So this walk ends early."""
    nodes: list[Any] = [reader.root_object.get("/Pages")]
    entries = pages = 0
    while nodes and pages <= MOST_PAGES:
        node = nodes.pop()
        if isinstance(node := node and node.get_object(), dict):
            if "/Kids" not in node:
                pages += 1
            elif isinstance(kids := node["/Kids"], list):
                nodes += kids
        if (entries := entries + 1) > MOST_TREE_ENTRIES:
            raise UnusableError(f"Its tree of pages has over {MOST_TREE_ENTRIES:,} entries, or holds itself.")
    if pages > MOST_PAGES:
        raise UnusableError(f"It has over {MOST_PAGES} pages, and a PDF may have 1 to {MOST_PAGES}.")

"""Opening a file, to learn whether it is whole and how large it is. This is the only place where one is decoded.

A few bytes can stand for gigabytes of pixels or hours of parsing, and a decoder may hold the GIL or crash. So this file
runs as a program, within the memory and the time that `checking.py` gives it, and imports nothing of Endstop.

It reads a line of JSON and then that many bytes, and answers with a line of JSON. Whatever else has to decode a file,
such as to convert or scale it, belongs in `inspect`.
"""

import contextlib
import ctypes
import importlib.util
import io
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pypdf import PdfReader

PDF, WEBP = "application/pdf", "image/webp"
LONGEST_SIDE = 8_000
MOST_PAGES = 600
# A tree of that many pages has no use for more entries than this, even with a node for each page.
MOST_TREE_ENTRIES = 10 * MOST_PAGES
# Only the streams that hold a PDF's structure are unpacked. Each may take this, and so many times the file's size.
STREAM_BYTES, STREAM_GROWTH = 1_000_000, 10
# A WebP or a progressive JPEG is decoded whole. One with more pixels than this is left to a process with more memory.
MANY_PIXELS = 8_000_000
PAGE_COUNT = re.compile(rb"/Count\s+(\d{1,12})\s*[/>]")


class UnusableError(Exception):
    """The file may be whole, but no model takes it. The message is a sentence that says why."""


def inspect(data: bytes, kind: str, *, has_much_memory: bool) -> dict[str, Any]:
    """A PDF's `pages` or an image's `width` and `height`. Or else one of `unusable`, `corrupt` and `needs_memory`."""
    try:
        if kind == PDF:
            return {"pages": _pages(data)}
        width, height = _webp(data, has_much_memory) if kind == WEBP else _image(data, kind, has_much_memory)
        return {"width": width, "height": height}
    except UnusableError as error:
        return {"unusable": str(error)}
    except MemoryError:
        return {"needs_memory": True}
    except Exception as error:  # Each decoder has errors of its own.
        return {"corrupt": str(error)[:500] or type(error).__name__}


def _image(data: bytes, kind: str, has_much_memory: bool) -> tuple[int, int]:
    """Of an animation only the first frame is decoded, which is all that a model is shown."""
    from PIL import Image, UnidentifiedImageError, WebPImagePlugin  # noqa: F401  Or Pillow would load all its plugins.

    try:
        image = Image.open(io.BytesIO(data), formats=[kind.removeprefix("image/").upper()])
    except UnidentifiedImageError:
        raise ValueError("its header can't be read") from None
    except Image.DecompressionBombError as error:
        raise UnusableError(str(error)) from None
    with image:
        _check_sides(*(size := image.size))
        image.draft(None, (1, 1))  # An ordinary JPEG is then read to its end in little memory.
        try:
            image.verify() if image.format == "PNG" else image.load()
        except OSError:
            # libjpeg reports that it ran out of memory in the same way as a broken file.
            if size[0] * size[1] > MANY_PIXELS and not has_much_memory:
                raise MemoryError from None
            raise
        return size


def _check_sides(width: int, height: int) -> None:
    if max(width, height) > LONGEST_SIDE:
        raise UnusableError(f"It has {width} by {height} pixels, and a side may have {LONGEST_SIDE:,}. Shrink it.")


def _webp(data: bytes, has_much_memory: bool) -> tuple[int, int]:
    """Pillow takes 16 bytes for each pixel of a WebP, and half of them just to open it. So the header is read first."""
    from PIL import WebPImagePlugin

    width, height = _webp_size(data)
    _check_sides(width, height)
    if width * height <= MANY_PIXELS:
        return _image(data, WEBP, has_much_memory)
    if not has_much_memory:
        raise MemoryError
    WebPImagePlugin.WebPImageFile(io.BytesIO(data))  # This checks the chunks, and touches none of that memory.
    _decode_webp(next((chunk[16:] for name, chunk in _webp_chunks(data) if name == b"ANMF"), data))
    return width, height


def _webp_size(data: bytes) -> tuple[int, int]:
    def number(start: int, length: int) -> int:
        return int.from_bytes(data[start : start + length], "little")

    match data[12:16]:
        case b"VP8X":
            return number(24, 3) + 1, number(27, 3) + 1
        case b"VP8L" if data[20:21] == b"\x2f":
            return (number(21, 4) & 0x3FFF) + 1, (number(21, 4) >> 14 & 0x3FFF) + 1
        case b"VP8 " if data[23:26] == b"\x9d\x01\x2a":
            return number(26, 2) & 0x3FFF, number(28, 2) & 0x3FFF
    raise ValueError("its header can't be read")


def _webp_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 12
    while at + 8 <= len(data):
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        yield data[at : at + 4], data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2


def _decode_webp(frame: bytes) -> None:
    """With the libwebp that Pillow has loaded, which by itself needs a third of the memory at most."""
    from PIL import _webp  # type: ignore[attr-defined,unused-ignore]

    try:
        library = ctypes.CDLL(_webp.__file__)
        decode, free = library.WebPDecodeYUV, library.WebPFree
    except (OSError, AttributeError):  # This build of Pillow hides it, so the chunks' check has to do.
        return
    decode.restype = ctypes.c_void_p
    # For the sides, the two planes of colour and the strides, none of which is of use here.
    places = [ctypes.byref(ctypes.c_void_p()) for _ in range(6)]
    if not (pixels := decode(frame, ctypes.c_size_t(len(frame)), *places)):
        raise ValueError("its pixels can't be decoded")
    free(ctypes.c_void_p(pixels))


def _pages(data: bytes) -> int:
    import pypdf
    from pypdf.errors import LimitReachedError

    unpacked = STREAM_BYTES + STREAM_GROWTH * len(data)
    limits = {f"{name}_maximum_output_length": unpacked for name in ("zlib", "lzw", "run_length")}
    with pypdf.apply_configuration(**limits):  # type: ignore[arg-type,unused-ignore]
        try:
            if (pages := _stated_pages(data)) <= MOST_PAGES:
                reader = pypdf.PdfReader(io.BytesIO(data))
                if reader.is_encrypted:
                    raise UnusableError(
                        "It is encrypted, perhaps only against editing, and providers refuse that. "
                        "Print it to a new PDF."
                    )
                _check_tree(reader)
                pages = len(reader.pages)
        except LimitReachedError as error:
            raise UnusableError(f"Its structure expands too far: {error}") from None
    if not 0 < pages <= MOST_PAGES:
        raise UnusableError(f"It has {pages:,} pages, and a PDF may have 1 to {MOST_PAGES}.")
    return pages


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


def _limit_memory(size: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Only Linux keeps to it.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def _limit_time(seconds: float) -> None:
    """The signal ends the process after so much of a core's time, whatever it is doing. Zero lifts the limit."""
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def main() -> None:
    """The arguments are the bytes of memory that it may take, and then the folders in which to find the libraries."""
    sys.path += sys.argv[2:]
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # So that nothing that a library prints is taken for an answer.
    logging.disable()
    if not all(map(importlib.util.find_spec, ("PIL", "pypdf"))):
        sys.exit(1)
    _limit_memory(int(sys.argv[1]))
    print(json.dumps({"ready": True}), file=answers, flush=True)
    while line := sys.stdin.buffer.readline():
        job = json.loads(line)
        data = sys.stdin.buffer.read(job["size"])
        importlib.import_module("pypdf" if job["kind"] == PDF else "PIL.Image")  # Before the file's time begins.
        _limit_time(job["seconds"])
        found = inspect(data, job["kind"], has_much_memory=job["has_much_memory"])
        _limit_time(0)
        del data
        print(json.dumps(found), file=answers, flush=True)


if __name__ == "__main__":
    main()

"""The files in a request, and what each API refuses of them: the shapes and limits in the providers' documentation."""

import base64
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image
from pypdf import PdfReader

PDF = "application/pdf"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Sent(NamedTuple):
    """`place` is "user" or "result"."""

    place: str
    media_type: str
    data: bytes


def files_in(api: str, body: dict[str, Any]) -> Iterator[Sent]:
    """Raises `ValueError` or `KeyError` for a part that isn't in this API's shape."""
    for message in body["input" if api == "responses" else "messages"]:
        if isinstance(message, dict):
            place = "result" if "output" in message else message.get("role", "")
            yield from _parts(
                "gemini" if is_gemini(body) else api, place, message.get("output", message.get("content"))
            )


def is_gemini(body: dict[str, Any]) -> bool:
    return str(body.get("model")).startswith("gemini-")


def _parts(api: str, place: str, content: Any) -> Iterator[Sent]:
    for part in content if isinstance(content, list) else ():
        match api, part:
            case "messages", {"type": "tool_result"}:
                yield from _parts(api, "result", part.get("content"))
            case "messages", {"type": "image" | "document", "source": {"type": "base64"} as source}:
                yield _checked(place, f"data:{source['media_type']};base64,{source['data']}", part["type"] == "image")
            case "responses", {"type": "input_image", "image_url": str(uri), "detail": "auto" | "low" | "high"}:
                yield _checked(place, uri, is_image=True)
            case "chat", {"type": "image_url", "image_url": {"url": str(uri)}}:
                yield _checked(place, uri, is_image=True)
            case "gemini", {"type": "image_url", "image_url": {"url": str(uri)}} if "image/gif" not in uri[:20]:
                yield _checked(place, uri, is_image=PDF not in uri[:30])
            case ("responses", {"type": "input_file"} as file) | ("chat", {"type": "file", "file": file}):
                if not file["filename"].endswith(".pdf"):
                    raise ValueError("A file's name must say that it is a PDF.")
                yield _checked(place, file["file_data"], is_image=False)
            case _, {"type": kind} if re.search("image|file|document", kind):
                raise ValueError(f"This API has no such part: {kind}.")


def _checked(place: str, uri: str, is_image: bool) -> Sent:
    head, _, encoded = uri.partition(";base64,")
    media_type = head.removeprefix("data:")
    if place not in ("user", "result") or media_type == head or media_type not in (IMAGES if is_image else (PDF,)):
        raise ValueError(f"{head[:50]} is not allowed in a {place} message.")
    return Sent(place, media_type, base64.b64decode(encoded, validate=True))


def file_faults(request: Any) -> Iterator[str]:
    sides, pages = [], 0
    for file in request.files:
        if file.media_type == PDF:
            pages += len(PdfReader(io.BytesIO(file.data)).pages)
            continue
        with Image.open(io.BytesIO(file.data)) as image:
            sides.append(max(image.size))
            if image.get_format_mimetype() != file.media_type:
                yield "The image does not match its media type."
        if request.api == "messages" and len(file.data) * 4 / 3 > 10_000_000:
            yield "An image exceeds 10 MB."
    if request.api != "messages":
        if len(sides) > 1_500 or sum(len(file.data) for file in request.files) > 50_000_000:
            yield "A request may have 1,500 images, and 50 MB of files."
    elif max(sides, default=0) > (2_000 if len(sides) > 20 else 8_000):
        yield "An image's dimensions exceed the most that is allowed."
    elif len(sides) + pages > 600 or request.size > 32_000_000:
        yield "A request may have 600 images or pages, and 32 MB."

"""What a file is, whether it is whole, and about how much of a model's window it takes."""

import io
import logging
import math

from PIL import Image, UnidentifiedImageError
from pypdf import PdfReader

from endstop.exceptions import ConfigError
from endstop.records.files import PDF, FileRef, MediaType

IMAGES: dict[str, MediaType] = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
# A PDF may have junk before its mark, and an image may name a PDF in its metadata.
IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")
LONGEST_SIDE = 8_000
MOST_PAGES = 600
PIXELS_PER_TOKEN = 750
# Providers scale a larger image down.
MOST_IMAGE_TOKENS = 4_800
PAGE_TOKENS = 1_600

# Its remarks name no file, and what matters is raised.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def inspect(data: bytes, id: str, name: str, media_type: str | None) -> FileRef:
    try:
        if b"%PDF-" in data[:1024] and not data.startswith(IMAGE_STARTS):
            pages = _pages(data)
            return FileRef(id=id, name=name, media_type=PDF, size=len(data), tokens=pages * PAGE_TOKENS, pages=pages)
        kind, width, height = _image(data)
    except UnidentifiedImageError:
        taken_for = f", though it is said to be {media_type}" if media_type in (PDF, *IMAGES.values()) else ""
        fix = "Convert it, or if it is text, give that as a string."
        raise ConfigError(f"The file {name!r} is not a PNG, JPEG, GIF, WebP or PDF{taken_for}. {fix}") from None
    except (ConfigError, Image.DecompressionBombError) as error:
        raise ConfigError(f"The file {name!r} can't be used. {error}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise ConfigError(f"The file {name!r} is corrupt or cut short: {error}") from None
    tokens = min(math.ceil(width * height / PIXELS_PER_TOKEN), MOST_IMAGE_TOKENS)
    return FileRef(id=id, name=name, media_type=kind, size=len(data), tokens=tokens, side=max(width, height))


def _pages(data: bytes) -> int:
    reader = PdfReader(io.BytesIO(data))
    if reader.is_encrypted:
        raise ConfigError(
            "It is encrypted, perhaps only against editing, and providers refuse that. Print it to a new PDF."
        )
    if not 0 < (pages := len(reader.pages)) <= MOST_PAGES:
        raise ConfigError(f"It has {pages:,} pages, and a PDF may have 1 to {MOST_PAGES}.")
    return pages


def _image(data: bytes) -> tuple[MediaType, int, int]:
    with Image.open(io.BytesIO(data), formats=list(IMAGES)) as image:
        width, height = image.size
        if max(width, height) > LONGEST_SIDE:
            raise ConfigError(f"It has {width} by {height} pixels, and a side may have {LONGEST_SIDE:,}. Shrink it.")
        image.draft(None, (1, 1))  # A JPEG is then read to its end in little memory.
        if image.format == "PNG":
            image.verify()
        else:
            image.load()
        # A camera's JPEG with a second picture inside has a format of its own.
        return IMAGES.get(image.format or "", "image/jpeg"), width, height

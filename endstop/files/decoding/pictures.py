"""What becomes of a picture. One that models take as it is only loses its metadata, and any other is drawn anew."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from endstop.files.decoding import drawing, webp
from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.drawing import Source
from endstop.files.decoding.metadata import STRIPPERS, Stripped
from endstop.files.decoding.parts import MOST_PARTS, Part, UnusableError

# The most that the providers' own APIs all take.
LONGEST_SIDE, LARGEST_SIZE = 8_000, 7_500_000
USUAL_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
# No model sees more pixels than this, and every API takes this many bytes.
DRAWN_SIDE, DRAWN_SIZE = 3_072, 3_750_000
# The pages or tiles of one file share so many bytes, which fit in any API's request.
SHARED_SIZE = 13_000_000
# A provider would scale a strip, such as a full-page screenshot, down until its text is a blur. So it is cut into
# tiles, which overlap so that each line of text is whole in one of them.
STRIP_RATIO, TILE_BREADTH, TILE_LENGTH, OVERLAP = 2.5, 2_000, 1_568, 80

# Of what is decoded, which for a large JPEG is a fraction of its pixels. Past `MANY_PIXELS` a brief try isn't enough.
MANY_PIXELS, MANY_WEBP_PIXELS, MOST_PIXELS = 16_000_000, 8_000_000, 100_000_000
SECONDS_PER_PIXEL = 5e-8
PLUGINS = {"PNG": "Png", "JPEG": "Jpeg", "GIF": "Gif", "WEBP": "WebP", "TIFF": "Tiff", "BMP": "Bmp", "AVIF": "Avif"}
LOSSY = ("JPEG", "HEIF", "AVIF")
# Some profiles with a wider range of colours have "sRGB" in their names too.
SRGB = re.compile(r"sRGB(?!.*(P3|linear|transfer|g10))", re.IGNORECASE)


def read(data: bytes, kind: str, allowance: Allowance) -> list[Part]:
    """Of an animation, that is its first frame. Of a TIFF, it is every page."""
    stripped = STRIPPERS.get(kind, Stripped)(data)
    with _opened(stripped.data, kind, allowance) as image:
        if _can_stay(image, kind, stripped):
            width, height = image.size
            _check_whole(image, allowance)
            return [Part(f"image/{kind.lower()}", stripped.data, width=width, height=height)]
        pages, parts = _pages(image), list[Part]()
        for number, page in enumerate(pages, 1):
            if len(pages) > 1:
                image.seek(page)
                allowance.need_much()
            tiles = _draw_page(image, kind, stripped, SHARED_SIZE // len(pages), allowance)
            parts += (tile.within(f"page {number} of {len(pages)}") if len(pages) > 1 else tile for tile in tiles)
            _check_count(len(parts))
        return parts


def shrink(data: bytes, kind: str, side: int, size: int, media_types: Sequence[str], allowance: Allowance) -> Part:
    """A picture that has been read before, for a model that takes less than most."""
    stripped = STRIPPERS[kind](data)
    with _opened(stripped.data, kind, allowance) as image:
        scale = min(1, min(side, DRAWN_SIDE) / max(image.size))
        source, scale = _loaded(image, kind, stripped, scale, allowance)
        return drawing.draw(source, (0, 0, *image.size), scale, size, media_types)


@contextmanager
def _opened(data: bytes, kind: str, allowance: Allowance) -> Iterator[Image.Image]:
    with allowance.importing(is_extra=False):  # Only this plugin is loaded, or Pillow would load them all.
        if kind == "HEIF":
            import pi_heif

            pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
        else:
            import_module(f"PIL.{PLUGINS[kind]}ImagePlugin")
    image = None
    if kind == "WEBP" and math.prod(size := webp.size_of(data)) > MANY_WEBP_PIXELS:
        _check_pixels(size)
        allowance.need_much(seconds=math.prod(size) * SECONDS_PER_PIXEL)
        image = webp.decode(data)
    try:
        image = image or Image.open(io.BytesIO(data), formats=[kind])
    except UnidentifiedImageError:
        raise ValueError("its header can't be read") from None
    except Image.DecompressionBombError as error:
        raise UnusableError(str(error)) from None
    pixels = math.prod(image.size)
    try:
        yield image
    except (OSError, RuntimeError):
        # Several decoders report that they ran out of memory in the same way as a broken file.
        if pixels > MANY_WEBP_PIXELS and allowance.limits == "brief":
            raise MemoryError from None
        raise


def _can_stay(image: Image.Image, kind: str, stripped: Stripped) -> bool:
    return (
        kind in STRIPPERS
        and len(stripped.data) <= LARGEST_SIZE
        and max(image.size) <= LONGEST_SIDE
        and image.mode in USUAL_MODES
        and not (_is_strip(image.size) or _profile(stripped.profile) or _orientation(stripped.exif) in drawing.TURNS)
        and not (kind == "WEBP" and webp.first_frame(stripped.data))
    )


def _check_whole(image: Image.Image, allowance: Allowance) -> None:
    if image.format == "PNG":
        image.verify()
        return
    if math.prod(image.size) > MANY_PIXELS:
        allowance.need_process()
    image.draft(None, (1, 1))  # An ordinary JPEG is then read to its end in little memory.
    image.load()


def _pages(image: Image.Image) -> list[int]:
    """A TIFF may also hold small previews of its pages, which say so in their first tag."""
    if image.format != "TIFF":
        return [0]
    pages = []
    with suppress(EOFError):
        for page in range(2 * MOST_PARTS + 2):
            image.seek(page)
            pages += [] if image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 else [page]
    _check_count(len(pages))
    image.seek(pages[0] if pages else 0)
    return pages or [0]


def _draw_page(image: Image.Image, kind: str, stripped: Stripped, size: int, allowance: Allowance) -> list[Part]:
    is_strip = _is_strip(image.size)
    scale = min(1, TILE_BREADTH / min(image.size) if is_strip else DRAWN_SIDE / max(image.size))
    count = math.ceil((max(image.size) * scale - OVERLAP) / (TILE_LENGTH - OVERLAP)) if is_strip else 1
    _check_count(count)
    source, scale = _loaded(image, kind, stripped, scale, allowance)
    (width, height), size = image.size, min(DRAWN_SIZE, size // count)
    if count == 1:
        return [drawing.draw(source, (0, 0, width, height), scale, size)]
    overlap = OVERLAP / scale
    step = (max(width, height) - overlap) / count
    spans = [(round(at * step), round((at + 1) * step + overlap)) for at in range(count)]
    boxes = [(0, start, width, end) if height > width else (start, 0, end, height) for start, end in spans]
    if drawing.is_reversed(source.orientation, is_tall=height > width):
        boxes.reverse()
    return [
        drawing.draw(source, box, scale, size).within(f"part {number} of {count}")
        for number, box in enumerate(boxes, 1)
    ]


def _loaded(
    image: Image.Image, kind: str, stripped: Stripped, scale: float, allowance: Allowance
) -> tuple[Source, float]:
    """The decoded picture, and what is left of `scale`, since a JPEG is scaled down in part while it is decoded."""
    longest = max(image.size) * scale
    if math.prod(image.size) > MANY_PIXELS:
        allowance.need_process()
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    _check_pixels(image.size)
    if allowance.limits == "thorough" or math.prod(image.size) > MANY_PIXELS:
        allowance.need_much(seconds=math.prod(image.size) * SECONDS_PER_PIXEL)
    image.load()
    # The decoders of TIFF and HEIF turn the picture themselves, and leave no orientation here.
    orientation = _orientation(stripped.exif if kind in STRIPPERS or kind == "TIFF" else image.info.get("exif"))
    across, down = map(float, image.info.get("dpi", (0, 0))) if kind == "TIFF" else (0, 0)
    source = Source(
        image,
        orientation=orientation,
        profile=_profile(stripped.profile or image.info.get("icc_profile")),
        is_photo=kind in LOSSY,
        stretch=across / down if down and 1.5 < across / down < 2.5 else 1,
    )
    return source, longest / max(image.size)


def _is_strip(size: tuple[int, int]) -> bool:
    return max(size) > max(DRAWN_SIDE, STRIP_RATIO * min(size))


def _check_pixels(size: tuple[int, int]) -> None:
    if math.prod(size) > MOST_PIXELS:
        raise UnusableError(
            f"It has {size[0]} by {size[1]} pixels, and the limit is {MOST_PIXELS:,} in all. Shrink it."
        )


def _check_count(count: int) -> None:
    if count > MOST_PARTS:
        raise UnusableError(f"It has over {MOST_PARTS} pages, or is as long as that many. Split it.")


def _orientation(exif: bytes | None) -> int:
    with suppress(Exception):  # Editors often leave broken EXIF in a picture that is whole.
        (tags := Image.Exif()).load(exif or b"")
        return int(tags.get(ExifTags.Base.Orientation, 1))
    return 1


def _profile(profile: bytes | None) -> ImageCms.ImageCmsProfile | None:
    """None if it is broken, or says only what a picture with no profile is taken to mean."""
    with suppress(OSError, TypeError, ImageCms.PyCMSError):
        if profile:
            parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return None if SRGB.search(ImageCms.getProfileDescription(parsed)) else parsed
    return None

"""Drawing a decoded picture anew: smaller, upright, opaque and in sRGB, as a PNG or a JPEG with nothing else in it."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from PIL import Image, ImageCms, ImageStat, JpegImagePlugin, PngImagePlugin  # noqa: F401  It saves with those two.

from endstop.files.decoding.parts import Part, UnusableError

Box = tuple[int, int, int, int]

PNG, JPEG = "image/png", "image/jpeg"
# What sets a picture upright, for each orientation that EXIF has.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
BAND_ROWS = 128
SHORTEST_SIDE = 64


@dataclass
class Source:
    """`stretch` is how much taller than wide its pixels are, as those of a fax are."""

    image: Image.Image
    orientation: int
    profile: ImageCms.ImageCmsProfile | None
    is_photo: bool
    stretch: float

    @cached_property
    def white(self) -> float:
        """In a grey picture with more than 8 bits. A file with 16 may use only 8 or 12 of them."""
        image = self.image if self.image.mode in ("I", "F", "I;16") else self.image.convert("I")
        brightest = cast(float, image.getextrema()[1])
        usual = (1, 255) if image.mode == "F" else (255, 4_095, 65_535)
        return next((each for each in usual if brightest <= each), brightest)


def draw(source: Source, box: Box, scale: float, size: int, media_types: Sequence[str] = (PNG, JPEG)) -> Part:
    """The part of the picture within `box`, in at most `size` bytes. It is made smaller than `scale` if it must be."""
    width, height = (box[2] - box[0]) * scale, (box[3] - box[1]) * scale * source.stretch
    picture = _reduced(source, box, max(int(1 / scale), 1))
    picture = _opaque(picture.resize((max(round(width), 1), max(round(height), 1)), Image.Resampling.LANCZOS))
    if source.profile:
        with suppress(ImageCms.PyCMSError):  # The profile may be for another kind of picture.
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, source.profile, srgb, outputMode="RGB") or picture
    picture = picture.convert("RGB") if picture.mode == "CMYK" else picture
    if source.orientation in TURNS:
        picture = picture.transpose(TURNS[source.orientation])
    picture.info.clear()
    while True:
        for media_type, data in _encodings(picture, media_types, is_photo=source.is_photo):
            if len(data) <= size:
                return Part(media_type, data, width=picture.width, height=picture.height)
        if max(picture.size) < SHORTEST_SIDE:
            raise UnusableError(f"It can't be made as small as {size:,} bytes.")
        shrink = 0.9 * math.sqrt(size / len(data))
        smaller = (math.ceil(picture.width * shrink), math.ceil(picture.height * shrink))
        picture = picture.resize(smaller, Image.Resampling.LANCZOS)


def is_reversed(orientation: int, *, is_tall: bool) -> bool:
    """Whether a strip's last stored row or column comes first once it is upright."""
    return orientation in ((3, 4, 6, 7) if is_tall else (2, 3, 7, 8))


def _reduced(source: Source, box: Box, factor: int) -> Image.Image:
    """In bands, since a change of mode would otherwise copy a picture that may take half of the memory."""
    left, top, right, bottom = box
    reduced = None
    for start in range(top, bottom, BAND_ROWS * factor):
        band = source.image.crop((left, start, right, min(start + BAND_ROWS * factor, bottom)))
        band = _in_usual_mode(band, source).reduce(factor)
        reduced = reduced or Image.new(band.mode, (band.width, math.ceil((bottom - top) / factor)))
        reduced.paste(band, (0, (start - top) // factor))
    assert reduced
    return reduced


def _in_usual_mode(band: Image.Image, source: Source) -> Image.Image:
    if band.mode.startswith(("I", "F")):  # Pillow's own conversion would make all but the darkest pixels white.
        factor = 255 / source.white
        return (band if band.mode == "F" else band.convert("I")).point(lambda value: value * factor).convert("L")
    if band.has_transparency_data:
        return band.convert("RGBA")
    return band if band.mode in ("L", "RGB", "CMYK") else band.convert("L" if band.mode == "1" else "RGB")


def _opaque(picture: Image.Image) -> Image.Image:
    """On white, unless what is drawn is nearly white itself."""
    if picture.mode != "RGBA":
        return picture
    alpha = picture.getchannel("A")
    is_light = alpha.getbbox() and ImageStat.Stat(picture.convert("L"), alpha).mean[0] > 220
    background = Image.new("RGB", picture.size, "dimgray" if is_light else "white")
    background.paste(picture, mask=alpha)
    return background


def _encodings(picture: Image.Image, media_types: Sequence[str], *, is_photo: bool) -> Iterator[tuple[str, bytes]]:
    """The best comes first. A PNG keeps the text of a screenshot or a scan sharp."""
    if PNG in media_types and not (is_photo and JPEG in media_types):
        picture.save(out := io.BytesIO(), "PNG", compress_level=3)
        yield PNG, out.getvalue()
    for quality in (90, 75) if JPEG in media_types else ():
        picture.save(out := io.BytesIO(), "JPEG", quality=quality)
        yield JPEG, out.getvalue()

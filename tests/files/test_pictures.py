"""Pictures as cameras, scanners and editors save them reach a model upright, legible and with no metadata."""

import io
import struct
from pathlib import Path

import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from endstop import ConfigError, File
from endstop.files.file import fitted
from tests.support.samples import image

SAVED = Path(__file__).with_name("saved")
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
# What a camera does to a picture, for each orientation that it then states.
STORED = {1: None, 2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


def saved(picture, format="PNG", **options):
    picture.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def marked(size=(80, 64)):
    """Blue, with its top left quarter red."""
    picture = Image.new("RGB", size, BLUE)
    picture.paste(RED, (0, 0, size[0] // 2, size[1] // 2))
    return picture


def as_a_camera(picture, format, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "SECRET phone"
    exif[0x8825] = {1: "N", 27: b"SECRET place"}
    turn = STORED[orientation]
    return saved(picture if turn is None else picture.transpose(turn), format, exif=exif.tobytes())


async def parts_of(data):
    return await fitted(File(data=data, name="x"))


async def shown(data):
    [part] = await parts_of(data)
    picture = Image.open(io.BytesIO(part.data))
    assert (picture.get_format_mimetype(), max(picture.size)) == (part.ref.media_type, part.ref.side)
    assert b"SECRET" not in part.data and not picture.getexif() and "icc_profile" not in picture.info
    return picture.convert("RGB")


def near(colour):
    return pytest.approx(colour, abs=25)


def check_is_upright(picture):
    width, height = picture.size
    corners = [picture.getpixel((x, y)) for y in (5, height - 5) for x in (5, width - 5)]
    assert (width > height, corners) == (True, [near(RED), near(BLUE), near(BLUE), near(BLUE)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
async def test_a_photo_is_turned_upright_and_loses_its_location(format):
    for orientation in STORED:
        check_is_upright(await shown(as_a_camera(marked(), format, orientation)))


async def test_a_phones_heic_and_a_bitmap_are_converted():
    check_is_upright(await shown((SAVED / "portrait.heic").read_bytes()))
    check_is_upright(await shown(saved(marked(), "BMP")))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
async def test_a_clean_picture_that_fits_stays_as_it_is(format):
    transparent = marked().convert("P" if format == "GIF" else "L" if format == "JPEG" else "RGBA")
    for data in (saved(marked((3_100, 1_300)), format), saved(transparent, format, progressive=True)):
        assert [part.data for part in await parts_of(data)] == [data]


def segment(marker, content):
    return bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content


async def test_every_kind_of_metadata_goes_and_no_pixel_changes():
    jpeg, png, gif = (saved(marked(), format) for format in ("JPEG", "PNG", "GIF"))
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Author", "SECRET")
    texts.add_text("Packed", "SECRET" * 500_000, zip=True)
    texts.add_itxt("XML:com.adobe.xmp", "SECRET")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    additions = [
        segment(0xE1, b"Exif\0\0broken SECRET" + jpeg),
        segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0SECRET"),
        segment(0xED, b"Photoshop 3.0\08BIM SECRET"),
        segment(0xE0, b"JFXX\0\x10" + jpeg),
        segment(0xE2, b"ICC_PROFILE\0\1\1SECRET"),
        segment(0xFE, b"SECRET"),
    ]
    for clean, data in [
        (jpeg, jpeg[:20] + b"".join(additions) + jpeg[20:-2] + segment(0xFE, b"SECRET") + b"\xff\xd9SECRET video"),
        (jpeg, as_a_camera(marked(), "JPEG", 1)),
        (jpeg, saved(marked(), "MPO", save_all=True, append_images=[marked()])),
        (png, saved(marked(), pnginfo=texts, icc_profile=srgb) + b"SECRET"),
        (b"GIF89a" + gif[6:], saved(marked(), "GIF", comment="SECRET") + b"SECRET"),
    ]:
        assert [part.data for part in await parts_of(data)] == [clean]
    webp = saved(marked(), "WEBP", lossless=True, xmp=b"SECRET", icc_profile=srgb) + b"SECRET"
    assert (await shown(webp)).tobytes() == marked().tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
async def test_a_colour_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert (await shown(saved(marked(), format, icc_profile=swapped))).getpixel((5, 5)) == near(BLUE)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", RED),
        ("CMYK", (0, 255, 255, 0), "TIFF", RED),
        ("I;16", 0x8000, "PNG", (128,) * 3),
        ("I;16B", 2_048, "TIFF", (128,) * 3),
        ("F", 0.5, "TIFF", (128,) * 3),
        ("1", 1, "TIFF", WHITE),
        ("P", RED, "TIFF", RED),
        ("RGBA", (0, 0, 0, 0), "TIFF", WHITE),
        ("LA", (0, 0), "TIFF", WHITE),
    ],
)
async def test_every_kind_of_pixel_keeps_its_look(mode, colour, format, expected):
    assert (await shown(saved(Image.new(mode, (9, 9), colour), format))).getpixel((4, 4)) == near(expected)


async def test_a_white_drawing_on_nothing_stays_visible():
    logo = Image.new("RGBA", (20, 20))
    logo.paste("white", (0, 0, 10, 20))
    picture = await shown(saved(logo, "TIFF"))
    assert picture.getpixel((2, 2)) == WHITE and max(picture.getpixel((18, 2))) < 128


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
async def test_an_animation_becomes_its_first_frame(format):
    data = saved(marked(), format, save_all=True, append_images=[ImageOps.mirror(marked())])
    check_is_upright(await shown(data))
    assert Image.open(io.BytesIO((await parts_of(data))[0].data)).n_frames == 1


async def test_every_page_of_a_fax_is_shown_in_its_true_shape():
    first, *rest = [Image.new("L", (40, 25), shade) for shade in (0, 100, 200)]
    parts = await parts_of(saved(first, "TIFF", save_all=True, append_images=rest, dpi=(200, 100)))
    assert [(part.ref.name, part.ref.part_of) for part in parts] == [(f"x: page {n} of 3", "x") for n in (1, 2, 3)]
    pages = [Image.open(io.BytesIO(part.data)) for part in parts]
    assert [(page.size, page.getpixel((0, 0))) for page in pages] == [((40, 50), shade) for shade in (0, 100, 200)]
    with pytest.raises(ConfigError, match="over 100 pages"):
        await parts_of(saved(first, "TIFF", save_all=True, append_images=[first] * 100))


@pytest.mark.parametrize("orientation", STORED)
async def test_a_full_page_screenshot_is_cut_into_tiles_that_lose_no_pixel(orientation):
    page = Image.new("RGB", (40, 9_000))
    for row in range(9_000):
        page.paste((row // 256, row % 256, 0), (0, row, 40, row + 1))
    tiles = [Image.open(io.BytesIO(part.data)) for part in await parts_of(as_a_camera(page, "PNG", orientation))]
    rows = [[256 * tile.getpixel((0, y))[0] + tile.getpixel((0, y))[1] for y in range(tile.height)] for tile in tiles]
    assert all(tile.width == 40 and tile.height <= 1_568 for tile in tiles)
    assert list(dict.fromkeys(row for tile in rows for row in tile)) == list(range(9_000))
    assert rows[0][-1] - rows[1][0] >= 70


@pytest.mark.slow
async def test_a_huge_photo_is_scaled_down():
    picture = await shown(as_a_camera(marked((8_064, 6_048)), "JPEG", 3))
    check_is_upright(picture)
    assert picture.size == (3_072, 2_304)
    [part] = await parts_of(image(size=(1_900, 1_800), noise=True))
    assert (part.ref.size <= 3_750_000, part.ref.side) == (True, 1_900)


@pytest.mark.parametrize("format", ["TIFF", "BMP", "AVIF", "WEBP", "HEIC"])
async def test_a_picture_that_is_cut_short_is_refused(format):
    data = (SAVED / "portrait.heic").read_bytes() if format == "HEIC" else image(format=format, noise=True)
    with pytest.raises(ConfigError, match="corrupt or cut short"):
        await parts_of(data[: len(data) * 9 // 10])

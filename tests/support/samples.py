"""Small images and PDFs."""

import io
import random

from PIL import Image
from pypdf import PdfWriter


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

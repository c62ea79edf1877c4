"""Decoding a large WebP. Pillow takes 16 bytes for each pixel of one, and half of them just to open it."""

import ctypes
import weakref

from PIL import Image

from endstop.files.decoding.metadata import webp_chunks


def size_of(data: bytes) -> tuple[int, int]:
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


def first_frame(data: bytes) -> bytes | None:
    """None if it isn't an animation."""
    return next((content[16:] for name, content in webp_chunks(data) if name == b"ANMF"), None)


def decode(data: bytes) -> Image.Image | None:
    """With the libwebp that Pillow has loaded, in half the memory at most. None if this build of Pillow hides it."""
    from PIL import _webp  # type: ignore[attr-defined,unused-ignore]

    try:
        library = ctypes.CDLL(_webp.__file__)
        to_pixels, free = library.WebPDecodeRGBA, library.WebPFree
    except (OSError, AttributeError):
        return None
    to_pixels.restype = ctypes.c_void_p
    frame, width, height = first_frame(data) or data, ctypes.c_int(), ctypes.c_int()
    if not (address := to_pixels(frame, ctypes.c_size_t(len(frame)), ctypes.byref(width), ctypes.byref(height))):
        raise ValueError("its pixels can't be decoded")
    pixels = (ctypes.c_char * (4 * width.value * height.value)).from_address(address)
    weakref.finalize(pixels, free, ctypes.c_void_p(address))
    return Image.frombuffer("RGBA", (width.value, height.value), pixels, "raw", "RGBA", 0, 1)  # type: ignore[arg-type,unused-ignore]

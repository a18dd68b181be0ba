"""Decoding by content, and what makes an image corrupt."""

from __future__ import annotations

import io
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hvdtrain.errors import InputError

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
MAX_CORRUPT_SHARE = 0.01
#: Up to this many corrupt images are borne whatever their share, so one does not stop a small data set.
ALWAYS_BORNE = 5

EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_EXIF = 0xE1
_UPRIGHT_EXIF = (b"\x12\x01\x03\x00\x01\x00\x00\x00\x01\x00", b"\x01\x12\x00\x03\x00\x00\x00\x01\x00\x01")

# Pillow warns of an image's size before MAX_PIXELS can refuse it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class CorruptImage(Exception):
    """An image cannot be used. The message says why, without naming it."""


def is_image_name(name: str) -> bool:
    return name[0] != "." and name.lower().endswith(EXTENSIONS)


def check_corrupt_share(corrupt: int, total: int) -> None:
    """Raise `InputError` if too many of `total` images were corrupt."""
    if corrupt > max(ALWAYS_BORNE, MAX_CORRUPT_SHARE * total) or 0 < total <= corrupt:
        raise InputError(
            f"{corrupt:,} of {total:,} images are corrupt or missing, more than the limit of "
            f"{MAX_CORRUPT_SHARE:.0%}. `hvdtrain data check DIR` lists them."
        )


def decode(data: bytes) -> np.ndarray:
    """Return upright H x W x 3 uint8 pixels, or raise `CorruptImage`."""
    if not data:
        raise CorruptImage("it is empty")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image.width, image.height)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16-bit grey at 255, which leaves a white image.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        return np.asarray(image.convert("RGB"))
    except CorruptImage:
        raise
    except UnidentifiedImageError as error:
        raise CorruptImage("it is not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise CorruptImage(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise CorruptImage(str(error) or type(error).__name__) from error


def for_tensorflow(data: bytes) -> bytes:
    """Return bytes that TensorFlow's JPEG and PNG decoder turns into the pixels that `decode` gives.

    Ordinary files pass after a look at the header, to be decoded outside the GIL. The rest go through Pillow.
    """
    try:
        size = _plain_jpeg_size(data) if data.startswith(b"\xff\xd8") else _plain_png_size(data)
    except struct.error:
        size = None
    if size is not None:
        _check_size(*size)
        return data
    buffer = io.BytesIO()
    Image.fromarray(decode(data)).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise CorruptImage(f"it has {width} x {height} pixels, more than the limit of {MAX_PIXELS:,}")


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the size of an upright, 8-bit, grey or colour JPEG that has its end."""
    # TensorFlow's decoder would print errors of its own for a truncated file, in every epoch.
    if b"\xff\xd9" not in data[-1024:]:
        return None
    position = 2
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xDA:
            return None
        if marker in _JPEG_FRAMES:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, position + 4)
            return (width, height) if bits == 8 and channels in (1, 3) else None
        if marker == _JPEG_EXIF and _may_be_turned(data[position : position + length + 2]):
            return None
        position += length + 2


def _may_be_turned(segment: bytes) -> bool:
    """Tell whether EXIF or XMP holds an orientation other than upright."""
    tags = sum(segment.count(upright[:8]) for upright in _UPRIGHT_EXIF)
    if tags:
        return tags != sum(segment.count(upright) for upright in _UPRIGHT_EXIF)
    return b"tiff:Orientation" in segment


def _plain_png_size(data: bytes) -> tuple[int, int] | None:
    if not data.startswith(_PNG_START) or b"IEND" not in data[-1024:] or b"eXIf" in data:
        return None
    width, height, bits = struct.unpack_from(">IIB", data, len(_PNG_START))
    return (width, height) if bits == 8 else None

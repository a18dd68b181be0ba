"""Decoding by content, and what makes an image corrupt."""

import io
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hvdtrain.data.conversion import PixelConversion, deep_values, to_rgb
from hvdtrain.errors import InputError

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
MAX_CORRUPT_SHARE = 0.01
#: This many corrupt images are allowed whatever their share, so that one does not stop a small data set.
CORRUPT_ALWAYS_ALLOWED = 5

EXTENSIONS = tuple(
    [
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
        ".avif",
    ]
)

_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM"]
_FORMATS += ["AVIF"] * (".avif" in Image.registered_extensions())
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_EXIF, _ORIENTATION = 0xE1, 0x0112
#: In a camera's file, the EXIF orientation follows one of these byte strings within the first 2 KiB.
TURN_MARKS, TURN_BYTES = (b"\x12\x01\x03\x00\x01\x00\x00\x00", b"\x01\x12\x00\x03\x00\x00\x00\x01\x00"), 2048
USUAL_CONVERSION = PixelConversion()

# Pillow warns of an image's size before MAX_PIXELS can refuse it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class CorruptImage(Exception):
    """An image cannot be used. The message says why, without naming it."""


def is_image_name(name: str) -> bool:
    return name[0] != "." and name.lower().endswith(EXTENSIONS)


def check_corrupt_share(corrupt: int, total: int) -> None:
    """Raise `InputError` if too many of `total` images were corrupt."""
    if corrupt > max(CORRUPT_ALWAYS_ALLOWED, MAX_CORRUPT_SHARE * total) or 0 < total <= corrupt:
        raise InputError(
            f"{corrupt:,} of {total:,} images are corrupt or missing, more than the limit of "
            f"{MAX_CORRUPT_SHARE:.0%}. `hvdtrain data check DIR` lists them."
        )


def opened(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(image.width, image.height)
    return image


def decode(data: bytes, conversion: PixelConversion = USUAL_CONVERSION) -> np.ndarray:
    """Return upright H x W x 3 uint8 pixels, or raise `CorruptImage`."""
    if not data:
        raise CorruptImage("it is empty")
    try:
        image = opened(data)
        deep = deep_values(image, data)
        upright = Image.fromarray(to_rgb(image, deep, conversion))
        upright.getexif().update({_ORIENTATION: image.getexif().get(_ORIENTATION, 1)})
        ImageOps.exif_transpose(upright, in_place=True)
        return np.asarray(upright)
    except CorruptImage:
        raise
    except UnidentifiedImageError as error:
        raise CorruptImage("it is not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise CorruptImage(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise CorruptImage(str(error) or type(error).__name__) from error


def for_tensorflow(data: bytes, conversion: PixelConversion = USUAL_CONVERSION) -> bytes:
    """Return bytes that TensorFlow's JPEG and PNG decoder turns into the pixels that `decode` gives.

    Ordinary files pass after a look at the header, to be decoded outside the GIL. The rest go through Pillow.
    """
    try:
        size = (
            _plain_jpeg_size(data, conversion.turns)
            if data.startswith(b"\xff\xd8")
            else _plain_png_size(data)
        )
    except struct.error:
        size = None
    if size is not None:
        _check_size(*size)
        return data
    buffer = io.BytesIO()
    Image.fromarray(decode(data, conversion)).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise CorruptImage(f"it has {width} x {height} pixels, more than the limit of {MAX_PIXELS:,}")


def _plain_jpeg_size(data: bytes, turns: bool) -> tuple[int, int] | None:
    """Return the size of an 8-bit, grey or colour JPEG that has its end, and will come out upright."""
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
        is_turned = marker == _JPEG_EXIF and _may_be_turned(data[position : position + length + 2])
        if is_turned and not (turns and _shows_its_turn(data)):
            return None
        position += length + 2


def _may_be_turned(segment: bytes) -> bool:
    """Tell whether EXIF or XMP holds an orientation other than upright."""
    if tags := sum(map(segment.count, TURN_MARKS)):
        return tags != sum(segment.count(mark + b"\x01") for mark in TURN_MARKS)
    return b"tiff:Orientation" in segment


def _shows_its_turn(data: bytes) -> bool:
    """Whether the first orientation in the file's head, which TensorFlow can find, is the true one."""
    found = max(data[:TURN_BYTES].partition(mark)[2][:1] for mark in TURN_MARKS)
    try:
        return found == bytes([opened(data).getexif().get(_ORIENTATION, 1)])
    except Exception:  # `decode` will say what is wrong.
        return False


def _plain_png_size(data: bytes) -> tuple[int, int] | None:
    if not data.startswith(_PNG_START) or b"IEND" not in data[-1024:] or b"eXIf" in data:
        return None
    width, height, bits, kind = struct.unpack_from(">IIBB", data, len(_PNG_START))
    is_opaque = not kind & 4 and data.find(b"tRNS", 0, data.find(b"IDAT")) < 0
    return (width, height) if bits == 8 and is_opaque else None

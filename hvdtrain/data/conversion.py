"""How images become 8-bit RGB: the scale for those of more bits, and the background of transparent ones."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

#: The values that stand for white in cameras' and programs' files.
_WHOLE_RANGES, _FLOAT_RANGES = (2, 2**8, 2**10, 2**12, 2**14, 2**16), (1, 2**8, 2**10, 2**12, 2**14, 2**16)
#: This share of the values may lie outside the scale at each end, as hot pixels do.
OUTLIERS, _SAMPLED = 1e-3, 20_000
#: A drawing on a transparent background gets a black one if its mean grey level is above this.
WHITE_INK = 200


class PixelConversion(NamedTuple):
    #: In an image of more than 8 bits, the value of black, and the first value beyond white.
    low: float = 0
    high: float = 2**16
    #: The grey under transparent pixels. None keeps the colour that they hide.
    background: int | None = 255
    #: Whether the input pipeline turns JPEGs upright itself, which costs every image a little.
    turns: bool = False

    def to_stored(self) -> dict[str, Any]:
        """A checkpoint has the background under the key `ground`."""
        return {"low": self.low, "high": self.high, "ground": self.background, "turns": self.turns}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "PixelConversion":
        return cls(**{"background" if key == "ground" else key: value for key, value in stored.items()})

    def describe(self) -> list[str]:
        notes = [f"Images of more than 8 bits are scaled from {self.low:g} (black) to {self.high:g} (white)."]
        return notes * (self[:2] != PixelConversion()[:2]) + ["Transparent pixels are black."] * (
            self.background == 0
        )


def to_rgb(image: Image.Image, deep: np.ndarray | None, conversion: PixelConversion) -> np.ndarray:
    """`deep` has the image's values, if they have more than 8 bits."""
    if deep is not None:
        gain = np.float32(256 / (conversion.high - conversion.low))
        levels = (np.nan_to_num(deep.astype(np.float32)) - conversion.low) * gain
        image = Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8))
    elif image.has_transparency_data or image.mode == "P":
        image = image.convert("RGBA")
        if conversion.background is not None:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, (*[conversion.background] * 3, 255)), image
            )
    return np.asarray(image.convert("RGB"))


def deep_values(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Return the image's values if they have more than 8 bits. Call it before the image is loaded."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.format != "PNG" or [tile[3] for tile in image.tile] != ["RGB;16B"]:  # type: ignore[attr-defined]
        return None
    # Pillow keeps only each value's first byte. Told that the order is the other, it keeps the second.
    second = Image.open(io.BytesIO(data))
    second.tile = [tile._replace(args="RGB;16L") for tile in second.tile]
    return np.asarray(image).astype(np.uint16) << 8 | np.asarray(second)


def choose(images: Iterable[tuple[Image.Image, bytes]]) -> PixelConversion:
    """Choose the conversion from a sample of the training images, each given with its file's bytes."""
    values, inks, turns = [], [], False
    for image, data in images:
        with suppress(Exception):  # A corrupt image is reported when it is trained on.
            if (deep := deep_values(image, data)) is not None:
                values.append(deep.ravel()[:: deep.size // _SAMPLED | 1])
            elif image.has_transparency_data:
                grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")), -1, 0)
                inks += [np.average(grey, weights=alpha)] if alpha.min() < 255 and alpha.any() else []
            turns |= image.format in ("JPEG", "MPO") and image.getexif().get(0x0112, 1) != 1
    scale = _scale_of(np.concatenate(values)) if values else PixelConversion()[:2]
    return PixelConversion(*scale, background=0 if inks and np.mean(inks) > WHITE_INK else 255, turns=turns)


def _scale_of(values: np.ndarray) -> tuple[float, float]:
    """Return the smallest standard range that holds nearly all values, or else the values' own range."""
    ranges, values = _FLOAT_RANGES if values.dtype.kind == "f" else _WHOLE_RANGES, values[np.isfinite(values)]
    if not len(values := values[values != 0]):  # A dark background would hide a few bright spots.
        return PixelConversion()[:2]
    low, high = np.quantile(values.astype(np.float64), [OUTLIERS, 1 - OUTLIERS]).tolist()
    usual = next((each for each in ranges if high <= (each * 1.01 if each == 1 else each - 1)), None)
    if usual and high > usual / 16 and low > -usual / 100:
        return 0, usual
    return min(low, 0), high if high > min(low, 0) else 0

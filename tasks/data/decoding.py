"""From a sample's bytes to 8-bit RGB, as a viewer would show it."""

import io
import os
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from runner.contract.errors import IntegrityError, ResourceError
from runner.contract.samples import MAX_IMAGE_BYTES, Content
from runner.contract.stages import Decoding
from runner.digests import digest_bytes
from tasks.data import deep
from tasks.data.views import Cropped

Pixels = NDArray[np.uint8]

# Not EPS or PDF, for which Pillow would start other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "TGA")
ORIENTATION = 274
CONVERSION_BY_MODE = {"1": "grey", "L": "grey", "LA": "grey", "P": "palette", "PA": "palette", "CMYK": "cmyk"}

Image.MAX_IMAGE_PIXELS = None  # deep.check_size applies our own limit.


def read_bytes(content: Content) -> bytes:
    if content.error:
        raise ValueError(content.error)
    if not os.path.exists(content.file):  # noqa: PTH110
        raise ResourceError(
            "the stage cannot see its file.",
            "If it has not been removed, the engine does not share this path: in a CI container, mount it at the "
            "same place, or pass --backend local.",
        )
    with open(content.file, "rb") as file:  # noqa: PTH123
        if content.size is None and file.seek(0, io.SEEK_END) > MAX_IMAGE_BYTES:
            raise ValueError(f"the file is larger than {MAX_IMAGE_BYTES >> 30} GB")
        file.seek(content.offset)
        data = file.read(content.size)
    if content.deflated:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_IMAGE_BYTES)
    check_unchanged(content, digest_bytes(data))
    return data


def check_unchanged(content: Content, digest: str) -> None:
    if digest != content.digest:
        raise IntegrityError("it changed while it was being scored.", "Run the command again once the set is still.")


def decode(data: bytes, content: Content, decoding: Decoding) -> tuple[Pixels, list[str]]:
    """The pixels, and the names of the conversions that they needed."""
    conversions: list[str] = []
    if content.shape:
        array: NDArray[Any] = np.frombuffer(data, content.dtype).reshape(content.shape)
        raster = deep.Raster(np.moveaxis(array, 0, -1) if content.planar else array)
        image = as_viewed(deep.to_image(raster, decoding, conversions), conversions)
    elif decoding.rule == "pillow":
        image = _open(data)
        conversions += [] if image.mode == "RGB" else [CONVERSION_BY_MODE.get(image.mode, "other")]
        image = image.convert("RGB")
    elif found := deep.read(data):
        image = deep.to_image(found, decoding, conversions)
        image.getexif()[ORIENTATION] = found.orientation
        image = as_viewed(image, conversions)
    else:
        image = _open(data)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            is_16_bit = image.mode.startswith("I;16") or image.format == "PPM" and image.mode == "I"  # noqa: RUF021
            image = deep.to_image(deep.Raster(values.astype(np.uint16) if is_16_bit else values), decoding, conversions)
        image = as_viewed(image, conversions)
    if decoding.jpeg_quality:
        image.save(encoded := io.BytesIO(), "JPEG", quality=decoding.jpeg_quality)
        image = Image.open(encoded)
    pixels = np.asarray(image)
    if decoding.fit:
        pixels = Cropped(decoding.fit, decoding.fit, Image.Resampling.BILINEAR, rounded=True)(pixels)
    return pixels, conversions


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError("not an image in a format that can be read" if data else "the file is empty") from None
    deep.check_size(*image.size)
    # In one call: by default Pillow goes back to Python for every 64 kB.
    image.decodermaxblock = max(len(data), 1 << 16)
    return image


def as_viewed(image: Image.Image, conversions: list[str]) -> Image.Image:
    if getattr(image, "is_animated", False):
        conversions.append("first_frame")
    if image.getexif().get(ORIENTATION) in range(2, 9):
        conversions.append("exif_orientation")
        image = ImageOps.exif_transpose(image)
    if image.mode not in ("RGB", "RGBA"):
        conversions.append(CONVERSION_BY_MODE.get(image.mode, "other"))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            conversions.append("alpha")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def is_blank(pixels: Pixels) -> bool:
    """One colour all over. Nearly every real image fails on the first row."""
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all())

"""Data that is not plain bytes: 16 bits, floats and extra bands. Pillow would clip it or drop bits."""

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.contract.stages import Decoding
from tasks.data.stretch import choose_bands, scaled_bands, to_bytes

MAX_PIXELS = 500_000_000
MAX_VALUES = 2_000_000_000
PNG = b"\x89PNG\r\n\x1a\n"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MIN_IS_WHITE, MIN_IS_BLACK, RGB = 0, 1, 2
ALPHA_SAMPLES = (1, 2)


@dataclass(frozen=True)
class Raster:
    values: NDArray[Any]
    # Whether a second or fourth band is opacity.
    has_alpha: bool = True
    orientation: int = 1


def check_size(width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS or width * height * bands > MAX_VALUES:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def read(data: bytes) -> Raster | None:
    """A 16-bit PNG, or a TIFF that is not an ordinary picture. None for everything else."""
    if data.startswith(PNG) and data[24:25] == b"\x10":
        import imagecodecs

        check_size(*struct.unpack(">II", data[16:24]))
        return Raster(imagecodecs.png_decode(data))
    return _read_tiff(data) if data.startswith(TIFF) else None


def _read_tiff(data: bytes) -> Raster | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages[0]
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA_SAMPLES
        is_picture = page.dtype in (np.uint8, bool) and (has_alpha or not page.extrasamples)
        if page.photometric not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB) or is_picture:
            return None
        check_size(page.imagewidth, page.imagelength, page.samplesperpixel)
        values = page.asarray()
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        if page.photometric == MIN_IS_WHITE and values.dtype.kind == "u":
            values = ~values
        orientation = int(page.tags.valueof("Orientation", 1))
        return Raster(values, has_alpha, orientation)


def to_image(raster: Raster, decoding: Decoding, conversions: list[str]) -> Image.Image:
    values, alpha = np.atleast_3d(raster.values), None
    count = values.shape[2]
    if raster.has_alpha and count in (2, 4) and values.dtype.kind == "u" and not decoding.bands:
        values, alpha = values[..., :-1], to_bytes(values[..., -1], 0, np.iinfo(values.dtype).max)
    else:
        values = values[..., [band - 1 for band in choose_bands(count, decoding)]]
        conversions += ["bands"] if decoding.bands and count > 1 else []
    if values.dtype == bool:
        values = values.astype(np.uint8) * 255
    elif values.dtype != np.uint8:
        conversions.append("stretch" if decoding.stretch else "16_bit")
        values = np.dstack(list(scaled_bands(np.moveaxis(values, 2, 0), decoding)))
    bands = values if alpha is None else np.dstack([values, alpha])
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)

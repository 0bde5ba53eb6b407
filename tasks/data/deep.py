"""Data that is not plain bytes: 16 bits, floats and extra bands. Pillow would clip it or drop bits."""

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.contract.errors import InputError
from runner.contract.stages import Decoding

MAX_PIXELS = 500_000_000
MAX_VALUES = 2_000_000_000
# 16-bit data counts as near black when 99% of it lies in the lowest quarter of the range.
NEAR_BLACK = 16384
PNG = b"\x89PNG\r\n\x1a\n"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MIN_IS_WHITE, MIN_IS_BLACK, RGB = 0, 1, 2
ALPHA_SAMPLES = (1, 2)


@dataclass(frozen=True)
class Raster:
    values: NDArray[Any]
    # Whether a second or fourth band is opacity.
    has_alpha: bool = True
    nodata: float | None = None
    orientation: int = 1


def check_size(width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS or width * height * bands > MAX_VALUES:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def read(data: bytes, decoding: Decoding) -> Raster | None:
    """A 16-bit PNG, or a TIFF that is not an ordinary picture. None for everything else."""
    if data.startswith(PNG) and data[24:25] == b"\x10":
        import imagecodecs

        check_size(*struct.unpack(">II", data[16:24]))
        return Raster(imagecodecs.png_decode(data))
    return _read_tiff(data, decoding) if data.startswith(TIFF) else None


def _read_tiff(data: bytes, decoding: Decoding) -> Raster | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages[0]
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA_SAMPLES
        is_picture = page.dtype in (np.uint8, bool) and (has_alpha or not page.extrasamples)
        if page.photometric not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB) or (is_picture and not decoding.bands):
            return None
        check_size(page.imagewidth, page.imagelength, page.samplesperpixel)
        values = page.asarray()
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        if page.photometric == MIN_IS_WHITE and values.dtype.kind == "u":
            values = ~values
        nodata = page.tags.valueof("GDAL_NODATA")
        orientation = int(page.tags.valueof("Orientation", 1))
        return Raster(values, has_alpha, None if nodata is None else float(nodata), orientation)


def to_image(raster: Raster, decoding: Decoding, conversions: list[str]) -> Image.Image:
    values, alpha = np.atleast_3d(raster.values), None
    count = values.shape[2]
    if raster.has_alpha and count in (2, 4) and values.dtype.kind == "u" and not decoding.bands:
        opacity = values[..., -1]
        values, alpha = values[..., :-1], _to_bytes(opacity, 0, _opaque(opacity, decoding))
    elif decoding.bands and count > 1:
        if max(decoding.bands) > count:
            raise InputError(f"it has {count} bands, so there is no band {max(decoding.bands)}.", "Correct --bands.")
        values = values[..., [band - 1 for band in decoding.bands]]
        conversions.append("bands")
    elif count not in (1, 3):
        raise InputError(
            f"it has {count} bands, and does not say which are red, green and blue.",
            "Pass --bands (such as 3,2,1), and for deep data --stretch percentile or --stretch LOW:HIGH.",
        )
    if values.dtype != np.uint8:
        values = _scaled(values, raster.nodata, decoding, conversions)
    bands = values if alpha is None else np.dstack([values, alpha])
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)


def _opaque(opacity: NDArray[Any], decoding: Decoding) -> float:
    """Data that needs a stretch often uses only part of the range for its alpha band too."""
    return max(float(opacity.max()), 1) if decoding.stretch else np.iinfo(opacity.dtype).max


def _scaled(values: NDArray[Any], nodata: float | None, decoding: Decoding, conversions: list[str]) -> NDArray[Any]:
    if values.dtype == bool:
        return values.astype(np.uint8) * 255
    if decoding.stretch:
        conversions.append("stretch")
        return np.dstack([_stretched(band, nodata, decoding) for band in np.moveaxis(values, 2, 0)])
    is_16_bit = values.dtype.kind == "u" and values.dtype.itemsize == 2
    if is_16_bit and (not values.any() or np.count_nonzero(values >= NEAR_BLACK) > values.size / 100):
        conversions.append("16_bit")
        return _to_bytes(values, 0, 65535)
    outcome = "would come out near black" if is_16_bit else "has no agreed black and white"
    raise InputError(
        f"it holds {values.dtype.name} from {np.nanmin(values):g} to {np.nanmax(values):g}, which {outcome}.",
        "Pass --stretch LOW:HIGH (such as 0:1, -1:1 or 0:4095) or --stretch percentile; --bands picks bands.",
    )


def _stretched(band: NDArray[Any], nodata: float | None, decoding: Decoding) -> NDArray[np.uint8]:
    """Nodata and NaN take no part in the percentiles, and come out black."""
    valid = np.isfinite(band) if nodata is None else np.isfinite(band) & (band != nodata)
    if not valid.any():
        raise ValueError("every pixel is nodata or NaN")
    low, high = decoding.stretch if isinstance(decoding.stretch, tuple) else np.percentile(band[valid], (2, 98))
    return _to_bytes(np.where(valid, band, np.float32(low)), low, high)


def _to_bytes(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    scaled = values.astype(np.float32)
    scaled -= low
    scaled *= 255 / max(high - low, 1e-30)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)

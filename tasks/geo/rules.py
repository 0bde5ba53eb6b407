"""The two rules that turn a raster into a picture. Each returns it with the name of its treatment."""

from typing import Any

import numpy as np
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags

from runner.contract.stages import PLAIN, Decoding
from tasks.data.stretch import choose_bands, percentiles, scaled_bands, to_bytes

COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def flowsat(raster: Any, side: int) -> tuple[Image.Image, str]:
    """FlowSat's references: the first three bands in file order, no nodata mask, the centre square, bilinear."""
    bands = raster.read([1, 2, 3] if raster.count >= 3 else [1])
    if bands.dtype.kind == "f" and not np.isfinite(bands).all():
        raise ValueError("it holds NaN or infinity")
    is_unit_float = bands.dtype.kind == "f" and bands.max() <= 1
    short = min(raster.shape)
    square = tuple(slice((length - short) // 2, (length - short) // 2 + short) for length in raster.shape)
    channels = []
    for band in bands:
        pixels = band[square]
        if band.dtype != np.uint8:
            # The percentiles are of the whole band, and only the square needs stretching.
            pixels = to_bytes(pixels, *((0, 1) if is_unit_float else percentiles(band)), truncate=True)
        channels.append(Image.fromarray(pixels))
    treatment = "8_bit" if bands.dtype == np.uint8 else "unit_float" if is_unit_float else "stretch"
    return _merged(channels).resize((side, side), Image.Resampling.BILINEAR), treatment


def general(raster: Any, decoding: Decoding) -> tuple[Image.Image | None, str]:
    """Bands by --bands or by their colour tags. Nodata, NaN and fully transparent pixels come out black."""
    tags = list(raster.colorinterp)
    data_bands = [index for index, tag in enumerate(tags, 1) if tag != ColorInterp.alpha]
    is_bytes = raster.dtypes[0] == "uint8"
    is_geographic = raster.crs is not None or raster.nodata is not None
    is_ordinary = is_bytes and not is_geographic and (len(data_bands) in (1, 3) or ColorInterp.cyan in tags)
    if ColorInterp.palette in tags or (is_ordinary and not decoding.bands):
        return None, PLAIN
    if decoding.bands:
        chosen = choose_bands(raster.count, decoding)
    elif all(colour in tags for colour in COLOURS):
        chosen = tuple(tags.index(colour) + 1 for colour in COLOURS)
    else:
        chosen = tuple(data_bands[index - 1] for index in choose_bands(len(data_bands), decoding))
    bands, valid = raster.read(chosen), None
    if MaskFlags.all_valid not in raster.mask_flag_enums[chosen[0] - 1]:
        # A pixel is missing where all its bands are: pure red has two zeros, and is no gap.
        valid = np.zeros(raster.shape, bool)
        for index in chosen:
            valid |= raster.read_masks(index) > 0
    if ColorInterp.alpha in tags:
        opaque = raster.read(tags.index(ColorInterp.alpha) + 1) > 0
        valid = opaque if valid is None else valid & opaque
    channels = [Image.fromarray(band) for band in scaled_bands(bands, decoding, valid)]
    del bands, valid  # A large scene needs their memory for the merged picture.
    treatment = "8_bit" if is_bytes else "stretch" if decoding.stretch else "16_bit"
    return _merged(channels), treatment


def _merged(channels: list[Image.Image]) -> Image.Image:
    return Image.merge("RGB", channels * (3 // len(channels)))

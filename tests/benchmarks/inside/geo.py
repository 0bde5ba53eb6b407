"""Writes 16-bit scenes; and reads them by the published method, in whole-image NumPy on every core."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from tests.geo.stand_ins import write_raster
from tests.pictures import picture


def write(folder, count, width, compression):
    height = int(width) * 7 // 8
    bands = np.moveaxis(np.asarray(picture(0, 2400, 2100)), 2, 0).astype(np.uint16) * 7
    bands += np.random.default_rng().integers(0, 40, bands.shape, np.uint16)
    bands = np.tile(bands, (1, -(-height // 2100), -(-int(width) // 2400)))[:, :height, : int(width)]
    for index in range(int(count)):
        bands[0, 0, 0] = index
        write_raster(Path(folder, f"{index}.tif"), bands, compress=compression)


def read_one(path):
    with rasterio.open(path) as raster:
        values = np.moveaxis(raster.read(), 0, 2).astype(np.float32)
    low, high = (np.percentile(values, share, axis=(0, 1)) for share in (2.0, 98.0))
    image = Image.fromarray((((values - low) / np.maximum(high - low, 1e-6)).clip(0, 1) * 255).astype(np.uint8))
    margin = (image.width - image.height) // 2
    return image.crop((margin, 0, margin + image.height, image.height)).resize((512, 512), Image.Resampling.BILINEAR)


def read(folder):
    with ProcessPoolExecutor() as pool:
        list(pool.map(read_one, Path(folder).iterdir()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])

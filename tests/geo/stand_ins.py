"""A small tree in fMoW's shape: drawn scenes of several types, sidecars and captions, and a few faults."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import rasterio

from tests.pictures import picture


def write_raster(path, bands, **options):
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", "GTiff", dtype=bands.dtype, **shape, **options) as file,
    ):
        file.write(bands)
    return path


def scene(number):
    """Mostly 11 bits in 16, as the real ones are said to be."""
    colours = np.moveaxis(np.asarray(picture(number, 90 + 7 * number, 150 - number)), 2, 0)
    deep = colours.astype(np.uint16) * 7 + np.random.RandomState(number).randint(0, 200, colours.shape).astype(
        np.uint16
    )
    others = {
        1: colours,
        2: colours / np.float32(255),
        3: deep.astype(np.float32),
        4: deep[:1],
        5: deep.astype(np.int16) - 500,
    }
    return (others | {6: np.concatenate([deep, deep[:1]])}).get(number, deep)


def main(root):
    stems = [f"{place:07d}/{place:07d}_{view}_rgb" for place in range(7) for view in (0, 1, 2, 10)]
    for number, stem in enumerate(stems):
        image, caption = root / "test" / f"{stem}.tif", root / "captions" / "test" / f"{stem}.txt"
        for file in (image, caption):
            file.parent.mkdir(parents=True, exist_ok=True)
        write_raster(image, scene(number))
        sidecar = {
            "gsd": 0.31 + number / 17,
            "cloud_cover": number * 3,
            "timestamp": f"{2003 + number}-07-{1 + number:02d}T10:00:00Z",
        }
        changes = {
            7: {"timestamp": "2016"},
            8: {"bounding_boxes": [{"centroid_lon_lat": [12.5, -33]}]},
            13: {"gsd": None},
        }
        image.with_suffix(".json").write_text(json.dumps(sidecar | changes.get(number, {})))
        caption.write_text(" \n" if number == 18 else f" An aerial view of Site {number}{', with roads' * number}.\n")
    (root / "test" / f"{stems[9]}.tif").write_bytes(b"II*\0 is all that is left")
    (root / "captions" / "test" / f"{stems[22]}.txt").unlink()
    write_raster(root / "test/0000000/0000000_0_ms.tif", scene(0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

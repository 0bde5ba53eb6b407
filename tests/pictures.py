"""Seeded pictures with some structure at every scale."""

import numpy as np
from PIL import Image


def picture(seed, width=32, height=None):
    random, size = np.random.default_rng(seed), (width, height or width)
    layers = (Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (2, 5, 23))
    return Image.fromarray(np.average([*map(np.asarray, layers)], 0, (3, 2, 1)).astype(np.uint8))


def picture_folder(folder, seeds, size=32, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        picture(seed, size).save(folder / f"{index:03d}.{suffix}")
    return folder

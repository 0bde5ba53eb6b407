"""What a statistics file holds, read from its headers. The stage reads the numbers."""

import json
import zipfile
from pathlib import Path

import numpy as np

from runner.contract.errors import InputError
from runner.sets.arrays import npz_headers
from runner.sets.model import Statistics
from runner.store import Store
from runner.store.hashing import digest_one

HEADER_KEY = "runner"
HEADER_FIELDS = {"format", "fid_protocol", "weights", "count", "set", "decoding"}


def read_statistics(store: Store, path: Path) -> Statistics | None:
    """None for an NPZ file that holds no statistics."""
    try:
        with zipfile.ZipFile(path) as archive:
            shapes = {name: header[0] for name, header in npz_headers(archive).items()}
        has_moments, features = "mu" in shapes or "sigma" in shapes, shapes.get("feats")
        if not (has_moments or features):
            return None
        dimensions = (shapes.get("mu") or features or (0,))[-1]
        if has_moments and (shapes.get("mu"), shapes.get("sigma")) != (
            (dimensions,),
            (dimensions, dimensions),
        ):
            raise ValueError(f"mu and sigma do not fit together: {shapes}")
        if features and features[1:] != (dimensions,):
            raise ValueError(f"feats should have a row for each image: {shapes}")
        with np.load(path) as arrays:
            header = json.loads(str(arrays[HEADER_KEY])) if HEADER_KEY in shapes else None
        if header is not None and (header.get("format") != 1 or not header.keys() >= HEADER_FIELDS):
            raise ValueError("a newer runner wrote it")
    except (ValueError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}.", "Write or fetch it again.") from None
    count = features[0] if features else None
    return Statistics(path, digest_one(store, path), dimensions, has_moments, count, header)

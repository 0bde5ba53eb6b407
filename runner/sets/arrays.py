"""Images in NPY and NPZ files, read one at a time."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from runner.contract.samples import MAX_IMAGE_BYTES, Content
from runner.sets.archives import Member

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
CHANNEL_COUNTS = (1, 3, 4)
FLAT_SIDES: dict[tuple[int, ...], int] = {(3 * side**2,): side for side in (32, 64)}


def read_header(file: IO[bytes]) -> Header:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    header: Header = read(file)
    return header


def npz_headers(archive: zipfile.ZipFile) -> dict[str, Header]:
    return {name[:-4]: read_header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}


def array_members(path: Path) -> Iterator[Member]:
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            file.seek(0)
            yield from _images(file, in_place=True)
            return
        with zipfile.ZipFile(file) as archive:
            shapes = {name: _unflattened(shape, dtype) for name, (shape, _, dtype) in npz_headers(archive).items()}
            stacks = [name for name, shape in shapes.items() if len(shape) in (3, 4)]
            if len(stacks) != 1:
                raise ValueError(f"it should hold one array of images, and holds {shapes}")
            yield from _images(archive.open(f"{stacks[0]}.npy"), in_place=False)


def _unflattened(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Downsampled ImageNet stores each image as CIFAR does: one row of red, green and blue planes."""
    side = FLAT_SIDES.get(shape[1:]) if dtype == np.uint8 else None
    return (shape[0], 3, side, side) if side else shape


def _images(file: IO[bytes], *, in_place: bool) -> Iterator[Member]:
    stored, by_columns, dtype = read_header(file)
    shape = _unflattened(stored, dtype)
    is_one_image = len(shape) == 3 and shape[2] in CHANNEL_COUNTS
    if len(shape) not in (3, 4) or is_one_image or dtype.kind not in "buif" or 0 in shape[1:]:
        raise ValueError(f"it holds {dtype} of shape {shape}, not N×H×W×C, N×C×H×W or N×H×W numbers")
    planar = len(shape) == 4 and shape[3] not in CHANNEL_COUNTS and shape[1] < shape[3]
    size = math.prod(shape[1:]) * dtype.itemsize
    if size * (shape[0] if by_columns else 1) > MAX_IMAGE_BYTES:
        raise ValueError(f"over {MAX_IMAGE_BYTES >> 30} GB would have to be read at once")
    whole = np.frombuffer(file.read(size * shape[0]), dtype).reshape(stored, order="F") if by_columns else None
    for index in range(shape[0]):
        offset = file.tell()
        data = file.read(size) if whole is None else whole[index].tobytes()
        if len(data) < size:
            raise ValueError("it ends too early")
        range_size = size if in_place and whole is None else None
        yield Member("", data, Content("", "", offset, range_size, False, shape[1:], dtype.str, planar))

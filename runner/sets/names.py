"""Which files are images, and the ids that their names give them."""

import re
from collections import Counter
from collections.abc import Sequence

IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"),
    # No decoder reads these. They are listed so that they count as dropped, and are not passed over.
    *(".heic", ".heif", ".jxl", ".exr"),
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tiff(name: str) -> bool:
    return name.lower().endswith((".tif", ".tiff"))


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def printable(name: str) -> str:
    """A file name that is not UTF-8 cannot go into JSON as it is."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def ids_of(names: Sequence[str]) -> list[str]:
    """Relative paths without their suffix. Names that would then collide keep it."""
    stems = [printable(name.rpartition(".")[0]) for name in names]
    if len(set(stems)) == len(stems):
        return stems
    counts = Counter(stems)
    ids = [stem if counts[stem] == 1 else printable(name) for name, stem in zip(names, stems, strict=True)]
    return ids if len(set(ids)) == len(ids) else list(map(printable, names))


def natural_order(name: str) -> list[str | int]:
    """Sorts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]

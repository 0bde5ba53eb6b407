"""Small copies of a run's images, to embed. They are for looking at; no number comes from them."""

import base64
import io
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from runner.contract.samples import Content, read_samples
from runner.digests import digest_bytes
from runner.report import SOURCES_NAME
from runner.results.record import Record

SIDE = 192
# Up to this size, an image is embedded without loss.
TINY = 64
MAX_BYTES = 64 << 20
MAX_PIXELS = 50_000_000
# This runs outside any container, so it opens only what a browser would, in modes that need no stretch.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")


def locate(record: Record, ids: Collection[str]) -> dict[str, Content]:
    """Where these samples' images are: in the run's folder, or where it found them."""
    found, folder = {}, record.path.resolve()
    with suppress(OSError, ValueError):
        found = {s.id: s.content for s in read_samples(folder / SOURCES_NAME) if s.id in ids and s.content}
    for row in record.rows:
        if row["id"] in ids and row.get("image") and (path := (folder / row["image"]).resolve()).is_relative_to(folder):
            found[row["id"]] = Content(str(path), digest="")
    return found


def thumbnail(content: Content | None) -> str | None:
    """A data URL; None where the image is gone, has changed, or is of a kind that only a stage decodes."""
    try:
        if content is None or (image := _open(content)) is None:
            return None
        image.thumbnail((SIDE, SIDE))
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError):
        return None
    flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    kind, encoded = "png" if max(flat.size) <= TINY else "jpeg", io.BytesIO()
    flat.save(encoded, kind, quality=75)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _open(content: Content) -> Image.Image | None:
    if not Path(content.file).is_file():
        return None
    with Path(content.file).open("rb") as file:
        file.seek(content.offset)
        data = file.read(min(content.size or MAX_BYTES, MAX_BYTES))
    if content.deflated:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_BYTES)
    if content.digest and content.digest != digest_bytes(data):
        return None
    if content.shape:
        pixels = np.frombuffer(data, content.dtype).reshape(content.shape)
        pixels = (np.moveaxis(pixels, 0, -1) if content.planar else pixels).squeeze()
        is_plain = pixels.dtype == np.uint8 and (pixels.ndim == 2 or pixels.shape[2:] == (3,))
        return Image.fromarray(pixels) if is_plain else None
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    return image if image.mode in MODES and image.width * image.height <= MAX_PIXELS else None

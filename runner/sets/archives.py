"""Readers for zip, tar and CIFAR archives. Each yields its images, and None for a file that is skipped."""

import pickletools
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from runner.contract.samples import MAX_IMAGE_BYTES, Content
from runner.sets.names import is_hidden, is_image
from runner.sets.text import decode_text

CIFAR_TRAINING = re.compile(r"(^|/)data_batch_[1-5](\.bin)?$|cifar-100-(python|binary)/train(\.bin)?$")
CIFAR_PIXELS = 3 * 32 * 32
MAX_CAPTION_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Member:
    """An image's bytes. `content` has a size only where the file holds them as one range."""

    name: str
    data: bytes
    content: Content = field(default_factory=lambda: Content("", ""))
    prompt: str | None = None
    is_caption: bool = False


def _tidy(name: str) -> str | None:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    return None if any(map(is_hidden, parts)) else "/".join(parts)


def _is_caption(name: str, size: int) -> bool:
    return name.lower().endswith(".txt") and size <= MAX_CAPTION_BYTES


def _caption(name: str, data: bytes) -> Member | None:
    try:
        return Member(name, b"", prompt=decode_text(data).strip(), is_caption=True)
    except UnicodeDecodeError:
        return None


def _check_size(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"{name} is larger than {MAX_IMAGE_BYTES >> 30} GB")


def zip_members(path: Path) -> Iterator[Member | None]:
    with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for info in (info for info in archive.infolist() if not info.is_dir()):
            name = _tidy(info.filename)
            if info.flag_bits & 1:
                raise ValueError("it is encrypted")
            if not name or not (is_image(name) or _is_caption(name, info.file_size)):
                yield None
                continue
            _check_size(name, info.file_size)
            try:
                data = archive.read(info)
            except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
                yield Member(name, b"", Content("", "", error=str(error))) if is_image(name) else None
                continue
            if not is_image(name):
                yield _caption(name, data)
            elif info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # The data follows the local header: 30 bytes, then a name and an extra field.
                raw.seek(info.header_offset + 26)
                offset = info.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
                deflated = info.compress_type == zipfile.ZIP_DEFLATED
                yield Member(name, data, Content("", "", offset, info.compress_size, deflated))
            else:
                yield Member(name, data)


def tar_members(path: Path) -> Iterator[Member | None]:
    batches: dict[str, bytes] = {}
    with path.open("rb") as raw, tarfile.open(fileobj=raw) as archive:
        is_plain = archive.fileobj is raw
        for info in (info for info in archive if not info.isdir()):
            name = _tidy(info.name)
            if not name or not (is_image(name) or CIFAR_TRAINING.search(name) or _is_caption(name, info.size)):
                yield None
                continue
            _check_size(name, info.size)
            try:
                file = archive.extractfile(info)
            except (KeyError, RecursionError):
                file = None
            if file is None:
                yield Member(name, b"", Content("", "", error="a link that leaves the archive"))
            elif is_image(name):
                in_place = is_plain and info.isreg() and not info.issparse()
                yield Member(name, file.read(), Content("", "", info.offset_data, info.size if in_place else None))
            elif CIFAR_TRAINING.search(name):
                batches[name] = file.read()
            else:
                yield _caption(name, file.read())
        # tarfile takes a cut between two members for the end, which in truth is a block of zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it ends too early")
    for name in sorted(batches):
        yield from cifar_members(name, batches[name])


def cifar_members(name: str, batch: bytes) -> Iterator[Member]:
    if name.endswith(".bin"):
        labels = 2 if "cifar-100" in name else 1
    else:
        # The pixels are the pickle's longest string. It is only scanned, never loaded.
        strings = (value for _, value, _ in pickletools.genops(batch) if isinstance(value, str | bytes))
        pixels = max(strings, key=len, default=b"")
        batch, labels = pixels.encode("latin-1") if isinstance(pixels, str) else pixels, 0
    if not batch or len(batch) % (CIFAR_PIXELS + labels):
        raise ValueError(f"{name} is not a whole CIFAR batch")
    layout = Content("", "", shape=(3, 32, 32), dtype="|u1", planar=True)
    for start in range(labels, len(batch), CIFAR_PIXELS + labels):
        yield Member("", batch[start : start + CIFAR_PIXELS], layout)

"""The licences that Python packages state, in wheels and inside images."""

import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path, PurePosixPath

from runner.bundle.index import UNSTATED, Item
from runner.text import one_line, shortened


def in_wheel(path: Path) -> Item:
    with zipfile.ZipFile(path) as wheel:
        name = next(name for name in wheel.namelist() if _is_metadata(name) and name.count("/") == 1)
        return _item(wheel.read(name), path.stat().st_size)


def in_layer(bundle: Path, offset: int) -> Iterator[Item]:
    with bundle.open("rb") as file:
        file.seek(offset)
        is_plain = file.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
        file.seek(offset)
        # A plain layer's contents are skipped over. A compressed one must be read through.
        with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:" if is_plain else "r|*") as layer:
            for member in layer:
                if member.isfile() and _is_metadata(member.name) and (content := layer.extractfile(member)):
                    yield _item(content.read(1 << 20), None)


def _is_metadata(name: str) -> bool:
    return name.endswith(".dist-info/METADATA") and "_vendor" not in PurePosixPath(name).parts


def _item(metadata: bytes, size: int | None) -> Item:
    fields = HeaderParser().parsestr(metadata.decode(errors="replace"))
    classes = [text.rpartition(":: ")[2] for text in fields.get_all("Classifier", []) if text.startswith("License ::")]
    # This older field holds a name, or a whole licence.
    stated = one_line(fields.get("License", ""))
    licence = fields.get("License-Expression") or (stated if len(stated) <= 60 else "") or ", ".join(classes) or stated
    name = f"{fields['Name']} {fields['Version']}"
    return Item(kind="package", name=name, bytes=size, licence=shortened(licence, 120) or UNSTATED)

"""The data files of an asset, whether it is a file, a folder or a zip archive."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from runner.contract.errors import InputError

MAX_UNPACKED_BYTES = 16 << 30

Lines = Iterator[tuple[int, str]]


def text_files(folder: Path, suffix: str) -> Iterator[tuple[str, Lines]]:
    """Each file's name and its numbered lines, in sorted order. A lone file may have any name."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if len(files) == 1 and files[0].suffix.lower() == ".zip":
        archive, names = _open_archive(files[0], suffix)
        found = [(name, _lines(name, archive.open(name))) for name in names]
    else:
        named = {path.relative_to(folder).as_posix(): path for path in files}
        found = [
            (name, _file_lines(name, path)) for name, path in named.items() if len(files) == 1 or _has(name, suffix)
        ]
    if not found:
        raise InputError(f"The data holds no {suffix} file.", f"Give a {suffix} file, or a folder or zip with some.")
    return iter(found)


def _has(name: str, suffix: str) -> bool:
    return name.lower().endswith(suffix) and not any(part.startswith(".") for part in Path(name).parts)


def _open_archive(path: Path, suffix: str) -> tuple[zipfile.ZipFile, list[str]]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError(f"{path.name} is not a whole zip archive.", "Download or pack it again.") from None
    members = [member for member in archive.infolist() if _has(member.filename, suffix)]
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES or any(m.flag_bits & 1 for m in members):
        raise InputError(f"{path.name} is encrypted, or unpacks to over 16 GB.", "Unpack the files that you need.")
    return archive, sorted(member.filename for member in members)


def _file_lines(name: str, path: Path) -> Lines:
    yield from _lines(name, path.open("rb"))


def _lines(name: str, stream: IO[bytes]) -> Lines:
    # Some of the Monash archive's comments are Windows-1252. All that matters in them is ASCII.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        try:
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise InputError(f"{name} is not UTF-8 text.", "Save it as UTF-8.")
                yield number, line.strip()
        except (zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{name} is damaged in its archive: {error}.", "Download or pack it again.") from None

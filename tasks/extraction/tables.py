"""Rows by content key, cached in packs of a few thousand.

Until its pack is full, each batch is appended to a journal, so that a killed stage loses none that had ended.
"""

import io
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tasks.stage import Cache

KEY_BYTES = 16
ROWS_PER_PACK = 4096
JOURNAL = ".journal"
DAMAGED = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)

Columns = dict[str, NDArray[Any]]


class Table:
    """Rows for a fixed set of keys. Those that the cache holds are filled in at once."""

    def __init__(self, cache: Cache, group: str, keys: Iterable[bytes], *, holds_rows: bool = True) -> None:
        """Without `holds_rows` it only knows which rows exist, and `columns` stays empty."""
        self._cache, self._group, self._holds_rows = cache, group, holds_rows
        self.row_of = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        self.filled = np.zeros(len(self.row_of), bool)
        self.columns: Columns = {}
        self._unsaved: list[Columns] = []
        self._unsaved_rows, self._name = 0, uuid.uuid4().hex
        for entry in cache.entries(group) if self.row_of else ():
            if self.filled.all():
                break
            # Where a zip's checksums fail, its rows are computed again.
            with suppress(*DAMAGED):
                for pack in _journal_packs(entry) if entry.suffix == JOURNAL else [entry]:
                    if self._take_from(pack):
                        cache.note_use(entry)

    def missing_keys(self) -> set[bytes]:
        return {key for key, filled in zip(self.row_of, self.filled.tolist(), strict=True) if not filled}

    def rows(self, keys: Iterable[bytes]) -> NDArray[np.intp]:
        return np.fromiter(map(self.row_of.__getitem__, keys), np.intp)

    def add(self, keys: Sequence[bytes], columns: Columns) -> None:
        self._fill(self.rows(keys), columns)
        self._unsaved.append(batch := {"keys": np.frombuffer(b"".join(keys), f"V{KEY_BYTES}"), **columns})
        self._unsaved_rows += len(keys)
        _write_pack(pack := io.BytesIO(), batch)
        with self._cache.growing(self._group, self._name + JOURNAL).open("ab") as journal:
            journal.write(len(pack.getbuffer()).to_bytes(8) + pack.getvalue())
        if self._unsaved_rows >= ROWS_PER_PACK:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        with self._cache.create(self._group, f"{self._name}.npz") as path, path.open("wb") as file:
            _write_pack(file, {name: np.concatenate([b[name] for b in self._unsaved]) for name in self._unsaved[0]})
        self._cache.growing(self._group, self._name + JOURNAL).unlink()
        self._unsaved, self._unsaved_rows, self._name = [], 0, uuid.uuid4().hex

    def _take_from(self, source: Path | IO[bytes]) -> bool:
        with zipfile.ZipFile(source) as pack:
            rows = np.array([self.row_of.get(key, -1) for key in _read(pack, "keys").tolist()])
            wanted = (rows >= 0) & ~self.filled[rows]
            if wanted.any():
                names = _read(pack, "names").tolist()
                self._fill(rows[wanted], {name: _read(pack, name)[wanted] for name in names})
        return bool(wanted.any())

    def _fill(self, rows: NDArray[np.intp], columns: Columns) -> None:
        for name, values in columns.items() if self._holds_rows else ():
            if name not in self.columns:
                self.columns[name] = np.zeros((len(self.filled), *values.shape[1:]), values.dtype)
            self.columns[name][rows] = values
        self.filled[rows] = True


def _write_pack(file: IO[bytes], columns: dict[str, Any]) -> None:
    """The zip's own list of members has no checksum, so the names are a member too."""
    np.savez(file, names=[name for name in columns if name != "keys"], **columns)


def _read(pack: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Read whole first: NumPy would stop where a damaged header says, short of the checksum."""
    array: NDArray[Any] = np.load(io.BytesIO(pack.read(f"{name}.npy")))
    return array


def _journal_packs(path: Path) -> Iterator[IO[bytes]]:
    """Each is its length and a pack. A last one that was cut off is left out."""
    content, start = path.read_bytes(), 8
    while (end := start + int.from_bytes(content[start - 8 : start])) <= len(content):
        yield io.BytesIO(content[start:end])
        start = end + 8

"""Rows by content key, cached in packs of a few thousand."""

import uuid
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tasks.stage import Cache

KEY_BYTES = 16
ROWS_PER_PACK = 4096
DAMAGED = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError)

Columns = dict[str, NDArray[Any]]


class Table:
    """Rows for a fixed set of keys. Those that the cache holds are filled in at once."""

    def __init__(self, cache: Cache, group: str, keys: Iterable[bytes]) -> None:
        self._cache, self._group = cache, group
        self.row_of = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        self.filled = np.zeros(len(self.row_of), bool)
        self.columns: Columns = {}
        self._unsaved: list[bytes] = []
        for pack in cache.entries(group) if self.row_of else ():
            if self.filled.all():
                break
            try:
                if self._take_from(pack):
                    cache.note_use(pack)
            except DAMAGED:
                continue  # The zip's checksums failed, so its rows are computed again.

    def missing_keys(self) -> set[bytes]:
        return {key for key, filled in zip(self.row_of, self.filled.tolist(), strict=True) if not filled}

    def rows(self, keys: Iterable[bytes]) -> NDArray[np.intp]:
        return np.fromiter(map(self.row_of.__getitem__, keys), np.intp)

    def add(self, keys: Sequence[bytes], columns: Columns) -> None:
        self._fill(self.rows(keys), columns)
        self._unsaved += keys
        if len(self._unsaved) >= ROWS_PER_PACK:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        rows = self.rows(self._unsaved)
        arrays: dict[str, Any] = {name: column[rows] for name, column in self.columns.items()}
        with self._cache.create(self._group, f"{uuid.uuid4().hex}.npz") as path, path.open("wb") as file:
            np.savez(file, keys=np.frombuffer(b"".join(self._unsaved), f"V{KEY_BYTES}"), **arrays)
        self._unsaved = []

    def _take_from(self, path: Any) -> bool:
        with np.load(path) as pack:
            rows = np.array([self.row_of.get(key, -1) for key in pack["keys"].tolist()])
            wanted = (rows >= 0) & ~self.filled[rows]
            if wanted.any():
                self._fill(rows[wanted], {name: pack[name][wanted] for name in pack.files if name != "keys"})
        return bool(wanted.any())

    def _fill(self, rows: NDArray[np.intp], columns: Columns) -> None:
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((len(self.filled), *values.shape[1:]), values.dtype)
            self.columns[name][rows] = values
        self.filled[rows] = True

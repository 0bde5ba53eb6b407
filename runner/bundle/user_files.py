"""The local files that a bundle carries. They keep their places relative to each other, so relative paths hold."""

import os
from pathlib import Path

from runner.assets.selection import visible_files
from runner.bundle.index import FILES_FOLDER, UNSTATED, Item
from runner.contract.errors import InputError


class UserFiles:
    def __init__(self) -> None:
        # By where each appears to be, with `..` worked out. Links are followed only to read.
        self._files: dict[str, str] = {}
        self._roots: dict[str, tuple[str, set[str]]] = {}

    def add_whole(self, path: Path) -> str:
        """A file, or a folder without its hidden files. Returns its `word`."""
        names = [name for name in visible_files(path) if (path / name).is_file()] if path.is_dir() else [path.name]
        self.add_some(path, names, UNSTATED)
        return self.word(path)

    def add_some(self, path: Path, names: list[str], licence: str) -> None:
        reals = [str(path / name) for name in names] if path.is_dir() else [str(path)] * len(names)
        added = {_place(real): real for real in reals}
        for place in added:
            if place.encode(errors="replace").decode() != place:
                raise InputError(f"The name of {place!a} is not UTF-8.", "Rename it.")
        self._files |= added
        self._roots.setdefault(_place(path), (licence, set()))[1].update(added)

    def has(self, path: Path) -> bool:
        return _place(path) in self._roots or _place(path) in self._files

    def word(self, path: Path) -> str:
        """How a command names it, until `anchored` is applied."""
        return FILES_FOLDER + _place(path)

    def anchored(self, word: str) -> str:
        """Once all files are added."""
        return word.replace(FILES_FOLDER + self._common, f"{FILES_FOLDER}/") if self._roots else word

    def by_name(self) -> dict[str, str]:
        """Each file's path in the bundle, and where to read it."""
        common = self._common if self._roots else ""
        return {place.removeprefix(common): real for place, real in sorted(self._files.items())}

    def folders(self) -> list[str]:
        return sorted(root.removeprefix(self._common) for root in self._roots if root not in self._files)

    def items(self) -> list[Item]:
        return [
            Item(kind="files", name=root.removeprefix(self._common), bytes=self._size(places), licence=licence)
            for root, (licence, places) in sorted(self._roots.items())
            if places
        ]

    def _size(self, places: set[str]) -> int:
        return sum(Path(self._files[place]).stat().st_size for place in places)

    @property
    def _common(self) -> str:
        """Above every root, since a result names a local asset by its folder."""
        return os.path.commonpath([Path(root).parent for root in self._roots]).rstrip("/") + "/"


def _place(path: Path | str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`resolve` would follow links)

"""`runner.bundle.install`: verify, then put everything in place or nothing.

Each step notes how it is undone. The last one, a rename, makes the bundle installed.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import IO

from runner.assets import blob_path
from runner.assets.lock import LOCK_NAME, LockFile
from runner.backends.apptainer_sandboxes import Sandboxes
from runner.backends.environments import REQUIREMENTS
from runner.backends.local import LocalBackend
from runner.bundle.archive import BLOCK_BYTES, Reader
from runner.bundle.disk import disk_errors
from runner.bundle.index import FILES_FOLDER, BackendName, Index
from runner.bundle.own_wheel import package_digest
from runner.bundle.records import RECORD, Installation, folder_of
from runner.bundle.target import this_platform, this_python
from runner.bundle.verifying import verified
from runner.contract.errors import InputError
from runner.contract.files import write_whole
from runner.options import Building
from runner.progress import Meter, say
from runner.store import BUNDLES, KEEPS, Store, require_space
from runner.store.hashing import digest_one

# The wheels themselves, and what they unpack to.
WHEEL_EXPANSION = 3.2


def install(file: str | Path, *, sha256: str | None = None, backend: BackendName | None = None) -> Installation:
    """Verify a bundle and install it into the store. Images serve `docker` and `apptainer` alike."""
    with verified(file, sha256) as (reader, index):
        backend = backend or index.backend
        _check_fit(reader.path, index, backend)
        with disk_errors("installed"), closing(Store()) as store, store.exclusive(BUNDLES), ExitStack() as undo:
            installation = _Installer(store, reader, index, undo).install(backend)
            undo.pop_all()
    if index.runner_digest != package_digest():
        say(
            f"This bundle was made by another runner (version {index.runner}), whose environments and numbers may "
            f"differ from this one's. `python3 {reader.path}` sets that one up."
        )
    return installation


def _check_fit(path: Path, index: Index, backend: str) -> None:
    if not index.target.is_this_machine:
        raise InputError(
            f"{path} is made for {index.target}, and this is {this_platform()} with Python {this_python()}.",
            f"Create it with --platform {this_platform()} --python-version {this_python()}"
            + (f", or run `python{index.target.python} {path}`." if index.target.platform == this_platform() else "."),
        )
    if backend not in (served := ["local"] if index.backend == "local" else ["docker", "apptainer"]):
        raise InputError(f"{path} serves --backend {' or '.join(served)}.", f"Create it with --backend {backend}.")


class _Installer:
    def __init__(self, store: Store, reader: Reader, index: Index, undo: ExitStack) -> None:
        self._store, self._reader, self._index, self._undo = store, reader, index, undo
        self._keeps: set[Path] = set()
        self._done = self._total = 0

    def install(self, backend: BackendName) -> Installation:
        index, store = self._index, self._store
        assets = [digest for digest in index.assets if not self._has_asset(digest)]
        own = self._size([*assets, *index.files.values()])
        wheels = {name: index.wheels[name] for environment in index.environments for name in environment.wheels}
        parts = {part for image in index.images for part in (image.config, *image.layers)}
        self._total = own + self._size([*wheels.values(), *parts])
        unpacked = WHEEL_EXPANSION * self._size(wheels.values()) + (backend == "apptainer") * self._size(parts)
        require_space(store.root, own + int(unpacked), "the bundle")
        with Meter("B") as self._meter:
            if backend == "docker":
                self._load_images()
            staged, blobs = store.scratch(), store.scratch()
            self._stage_own_folder(staged)
            for digest in assets:
                self._copy(digest, blobs / digest)
            if backend == "apptainer":
                self._unpack_images()
            if backend == "local":
                self._build_environments(wheels)
        for digest in assets:
            blob_path(store, digest).parent.mkdir(exist_ok=True)
            (blobs / digest).replace(blob_path(store, digest))
        return self._commit(staged, backend)

    def _has_asset(self, digest: str) -> bool:
        """A link into the Hub cache does not count: that cache is cleared without asking us."""
        blob = blob_path(self._store, digest)
        self._claim(blob.parent)
        return blob.is_file() and not blob.is_symlink() and digest_one(self._store, blob) == digest

    def _stage_own_folder(self, staged: Path) -> None:
        for folder in self._index.folders:
            (staged / "files" / folder).mkdir(parents=True, exist_ok=True)
        for name, digest in self._index.files.items():
            self._copy(digest, staged / "files" / name)
        for name, lock in self._index.requirements.items():
            write_whole(staged / REQUIREMENTS / name, lock)
        write_whole(staged / LOCK_NAME, LockFile(assets=self._index.pins).text())

    def _load_images(self) -> None:
        from runner.bundle.engine import load_images

        load_images(self._store, self._index.images, lambda digest: self._size([digest]), self._blocks, self._undo)

    def _unpack_images(self) -> None:
        sandboxes = Sandboxes(self._store)
        for image in self._index.images:
            pointer = sandboxes.pointer(image.name)
            if pointer.exists():
                self._undo.callback(write_whole, pointer, pointer.read_bytes())
            for entry in (*sandboxes.entries(image), pointer):
                self._claim(entry)
            sandboxes.unpack(image, self._open)
            sandboxes.name(image)

    def _build_environments(self, wheels: dict[str, str]) -> None:
        backend, folder = LocalBackend(self._store, Building(), {}), self._store.scratch()
        missing = [packed for packed in self._index.environments if not backend.is_built(packed.environment)]
        for packed in self._index.environments:
            self._claim(backend.folder(packed.environment))
        for name in {name for packed in missing for name in packed.wheels}:
            self._copy(wheels[name], folder / name)
        self._meter.close()
        for packed in missing:
            backend.build(packed.environment, wheels=[folder / name for name in packed.wheels])

    def _commit(self, staged: Path, backend: BackendName) -> Installation:
        folder = folder_of(self._store, self._reader.digest)
        site = [f"--backend={backend}", "--offline", f"--lock={folder / LOCK_NAME}"]
        commands = [
            [*_this_runner(), "run", *(word.replace(FILES_FOLDER, str(folder / "files")) for word in words), *site]
            for words in self._index.commands
        ]
        installation = Installation(
            sha256=self._reader.digest,
            file=self._reader.path.name,
            folder=folder,
            images=[image.name for image in self._index.images],
            commands=commands,
        )
        keeps = {str(entry.relative_to(self._store.root)) for entry in self._keeps}
        with suppress(FileNotFoundError):  # It may be installed for the other kind of container too.
            keeps.update((folder / KEEPS).read_text().splitlines())
        write_whole(staged / KEEPS, "".join(f"{line}\n" for line in sorted(keeps)))
        write_whole(staged / RECORD, installation.model_dump_json(indent=2))
        folder.parent.mkdir(exist_ok=True)
        if folder.exists():
            self._undo.callback(_move_back, earlier := self._store.scratch() / "earlier", folder)
            folder.rename(earlier)
        self._undo.callback(_delete, folder)
        staged.rename(folder)
        return installation

    def _claim(self, entry: Path) -> None:
        """The bundle keeps this entry. If it is new, a failure removes it."""
        if entry not in self._keeps and not entry.exists():
            self._undo.callback(_delete, entry)
        self._keeps.add(entry)

    def _size(self, digests: Iterable[str]) -> int:
        return sum(self._reader.extents[digest].size for digest in digests)

    def _copy(self, digest: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.writelines(self._blocks(digest))

    def _blocks(self, digest: str) -> Iterator[bytes]:
        with self._open(digest) as content:
            while block := content.read(BLOCK_BYTES):
                yield block

    def _open(self, digest: str) -> AbstractContextManager[IO[bytes]]:
        return self._reader.open(digest, self._count)

    def _count(self, size: int) -> None:
        self._done += size
        self._meter.show("Installing", self._done, self._total)


def _this_runner() -> list[str]:
    script = Path(sys.executable).with_name("runner")
    if not script.exists():
        return [sys.executable, "-m", "runner"]
    return ["runner" if shutil.which("runner") == str(script) else str(script)]


def _delete(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)


def _move_back(earlier: Path, folder: Path) -> None:
    if earlier.exists():
        earlier.rename(folder)

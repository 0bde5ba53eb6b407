"""The store (RUNNER_HOME): everything that can be fetched, built or computed again.

The store's unit is the entry: a file or folder that is used, protected and removed as one.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from runner.contract.errors import InputError, ResourceError
from runner.progress import size_text

# Entries by area. What can be computed again goes before what must be downloaded again.
COMPUTED = (
    *("cache/*/*/*", "prepared/*", "scores/*", "rehearsals/*", "sets/*"),
    *("digests/*", "code/*", "jobs/*", "downloads/*"),
)
DOWNLOADED = ("assets/*", "environments/*", "sandboxes/*")
# A folder for each installed bundle. The entries that its KEEPS file lists cannot be fetched again, so they stay.
BUNDLES, KEEPS = "bundles", "keeps.txt"


def store_root() -> Path:
    return Path(os.environ.get("RUNNER_HOME") or user_cache_path("runner")).expanduser().resolve()


class Store:
    """One process's access to the store. What it holds is safe from `runner gc` until it closes."""

    def __init__(self) -> None:
        self.root, self.opened = store_root(), time.time()
        self._refuse_strangers_folder()
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        (self.root / "leases").mkdir(parents=True, exist_ok=True)
        self.lease = self.root / "leases" / uuid.uuid4().hex
        self._held: set[Path] = set()
        self._cleanup = ExitStack()
        with self.exclusive("gc"):
            self.lease.touch()
            self._cleanup.callback(self.lease.with_suffix(".lock").unlink, missing_ok=True)
            self._cleanup.enter_context(FileLock(self.lease.with_suffix(".lock")))
            self._cleanup.callback(self.lease.unlink, missing_ok=True)

    def _refuse_strangers_folder(self) -> None:
        """`gc` empties these folders, so they must be ours. A store has `locks` before it has any of them."""
        areas = {pattern.partition("/")[0] for pattern in (*COMPUTED, *DOWNLOADED)} | {"scratch"}
        taken = sorted(area for area in areas if (self.root / area).exists())
        if taken and not (self.root / "locks").is_dir():
            raise InputError(
                f"RUNNER_HOME is {self.root}, whose folder {taken[0]} is not the runner's.", "Point it at a new folder."
            )

    def hold(self, *parts: str) -> Path:
        """The path of an entry, which need not exist yet. It is now protected, and marked as used."""
        path = self.root.joinpath(*parts)
        if path not in self._held:
            with self.exclusive("gc"), self.lease.open("a") as lease:
                print(path.relative_to(self.root), file=lease)
            self._held.add(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            mark_used(path)
        return path

    def scratch(self) -> Path:
        """A folder that goes when this process closes the store, or at the next `gc` if it is killed."""
        path = self.hold("scratch", uuid.uuid4().hex[:12])
        path.mkdir()
        self._cleanup.callback(shutil.rmtree, path, ignore_errors=True)
        return path

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        with FileLock(self.root / "locks" / f"{name}.lock"):
            yield

    def publish(self, built: Path, entry: Path) -> None:
        """Rename a finished folder into place. Another process may have put the same there first."""
        try:
            built.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise

    def close(self) -> None:
        self._cleanup.close()


def is_alive(lease: Path) -> bool:
    """A lease whose lock is free was left by a dead process, and is removed. Call it under the `gc` lock."""
    lock = lease.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=0):
            lease.unlink(missing_ok=True)
    except Timeout:
        return True
    lock.unlink(missing_ok=True)
    return False


def mark_used(entry: Path) -> None:
    """`gc` goes by an entry's own modification time."""
    with suppress(OSError):
        os.utime(entry)


def require_space(folder: Path, needed: int, purpose: str) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise ResourceError(
            f"About {size_text(needed)} is needed for {purpose}, and {existing} has {size_text(free)} free.",
            "Free some space (`runner gc --max-size 10GB`), or point RUNNER_HOME or --output at a larger disk.",
        )

"""Computed folders carry their files' digests, so that a damaged one is made again and never read."""

import json
from collections.abc import Callable
from pathlib import Path

from runner.contract.files import write_whole
from runner.store import Store
from runner.store.hashing import digest_files

SEAL_NAME = ".seal"


def seal(store: Store, entry: Path, built: Path | None = None) -> None:
    """`built` is where the entry lies until it is published."""
    folder = built or entry
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()]
    digests = _digests(store, entry, folder, names)
    if error := next((digest for digest in digests.values() if isinstance(digest, OSError)), None):
        raise error
    write_whole(folder / SEAL_NAME, json.dumps(digests))


def is_intact(store: Store, entry: Path) -> bool:
    try:
        sealed = dict(json.loads((entry / SEAL_NAME).read_bytes()))
        return bool(sealed) and _digests(store, entry, entry, list(sealed)) == sealed
    except (OSError, ValueError, TypeError):
        return False


def kept_folder(store: Store, entry: Path, fill: Callable[[Path], None]) -> Path:
    """The entry, made by `fill` where it is missing or damaged."""
    if not is_intact(store, entry):
        with store.exclusive(f"make-{entry.name}"):
            if not is_intact(store, entry):
                fill(built := store.scratch())
                seal(store, entry, built)
                if entry.exists():
                    entry.rename(store.scratch() / "damaged")
                store.publish(built, entry)
    return entry


def _digests(store: Store, entry: Path, folder: Path, names: list[str]) -> dict[str, str | OSError]:
    paths = [f"{folder}/{name}" for name in names]
    return dict(zip(names, digest_files(store, paths, memory=f"seal {entry}", label="Checking the cache"), strict=True))

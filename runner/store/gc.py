"""Shrinking the store: least recently used first, and never what a live process holds."""

import os
import shutil
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.store import COMPUTED, DOWNLOADED, KEEPS, Store, is_alive
from runner.store.bundles import in_bundles


@dataclass(frozen=True)
class Collection:
    removed: int
    freed: int
    remaining: int
    in_use: int


def collect(store: Store, max_size: int, *, dry_run: bool = False) -> Collection:
    trash = store.scratch()
    abandoned = [path for path in store.root.glob("scratch/*") if path != trash]
    entries = [*abandoned, *_oldest_first(store, COMPUTED), *_oldest_first(store, DOWNLOADED)]
    # Environments share files by hard links, and space returns only when the last of them goes.
    files = {entry: _files(entry) for entry in entries}
    links = Counter(inode for sizes in files.values() for inode in sizes)
    remaining = before = sum({inode: size for sizes in files.values() for inode, size in sizes.items()}.values())
    removed = in_use = 0
    with store.exclusive("gc"):
        held = _held(store)
        for entry in entries:
            if entry in held or not held.isdisjoint(entry.parents):
                in_use += sum(files[entry].values())
            elif remaining > max_size or entry in abandoned:
                links.subtract(files[entry].keys())
                remaining -= sum(size for inode, size in files[entry].items() if not links[inode])
                removed += 1
                if not dry_run and entry.exists():
                    entry.rename(trash / uuid.uuid4().hex)
    shutil.rmtree(trash, ignore_errors=True)
    return Collection(removed, before - remaining, remaining, in_use)


def remove_unused(store: Store, pattern: str) -> list[Path]:
    """Remove the matching entries that no live process holds, this one included."""
    trash = store.scratch()
    with store.exclusive("gc"):
        unused = sorted(set(store.root.glob(pattern)) - _held(store))
        for entry in unused:
            entry.rename(trash / entry.name)
    return unused


def _oldest_first(store: Store, patterns: tuple[str, ...]) -> list[Path]:
    return sorted((entry for pattern in patterns for entry in store.root.glob(pattern)), key=_last_use)


def _last_use(entry: Path) -> float:
    try:
        return entry.lstat().st_mtime
    except FileNotFoundError:
        return 0


def _files(entry: Path) -> dict[int, int]:
    """Size by inode. Files that a live process removes meanwhile are left out."""
    inside = (f"{folder}/{name}" for folder, _, names in os.walk(entry) for name in names)
    sizes = {}
    for path in inside if entry.is_dir() else [entry]:
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            continue
        sizes[status.st_ino] = status.st_size
    return sizes


def _held(store: Store) -> set[Path]:
    """What installed bundles and live processes hold."""
    held = {store.root / line for keeps in in_bundles(store, KEEPS) for line in keeps.read_text().splitlines()}
    for lease in filter(is_alive, [lock.with_suffix("") for lock in store.root.glob("leases/*.lock")]):
        with suppress(FileNotFoundError):  # It has just ended.
            held.update(store.root / line for line in lease.read_text().splitlines())
    return held

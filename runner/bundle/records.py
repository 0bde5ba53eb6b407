"""The bundles that are installed in the store. While one is, `runner gc` and `images prune` spare what it brought."""

import shutil
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from runner.contract.errors import InputError
from runner.store import BUNDLES, Store, store_root

RECORD = "installed.json"


class Installation(BaseModel):
    sha256: str
    file: str
    folder: Path
    images: list[str]
    # Each is a whole command line, as a list of arguments.
    commands: list[list[str]]


def installed() -> list[Installation]:
    records = sorted(store_root().glob(f"{BUNDLES}/*/{RECORD}"))
    return [Installation.model_validate_json(record.read_bytes()) for record in records]


def remove(sha256: str) -> Installation:
    """Delete a bundle's own files, by the start of its digest. Its assets and environments are no longer spared."""
    with closing(Store()) as store, store.exclusive(BUNDLES):
        found = [bundle for bundle in installed() if sha256 and bundle.sha256.startswith(sha256)]
        if len(found) != 1:
            raise InputError(f"{len(found)} installed bundles start with {sha256!r}.", "See `runner bundle list`.")
        shutil.move(folder_of(store, found[0].sha256), store.scratch())
    return found[0]


def folder_of(store: Store, sha256: str) -> Path:
    return store.root / BUNDLES / sha256[:12]

"""The lock file: revision and digests of assets that no manifest pins. Users commit it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from runner.catalog.models import FileName, FilePin
from runner.contract.errors import InputError
from runner.contract.files import write_whole
from runner.options import invalid
from runner.progress import say
from runner.store import Store
from runner.store.bundles import in_bundles
from runner.text import without_credentials

LOCK_NAME = "runner.lock"


class Pin(BaseModel):
    revision: str | None = None
    files: dict[FileName, FilePin]


class LockFile(BaseModel):
    format: Literal[1] = 1
    # Earlier versions kept a URL's credentials in its key.
    assets: dict[Annotated[str, AfterValidator(without_credentials)], Pin] = {}

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


class Lock:
    """The project's lock, then those of installed bundles, then the store's copy for offline runs from any folder."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self._store = path, store
        self._machine_wide = store.root / "fetched.lock.json"

    def find(self, origin: str, *, anywhere: bool) -> Pin | None:
        locks = (_read(path).assets for path in (self.path, *in_bundles(self._store, LOCK_NAME)))
        pin = next((pins[origin] for pins in locks if origin in pins), None)
        # A URL names no moving branch, so what it gave before is what this project would get.
        if pin is None and (anywhere or origin.startswith(("http://", "https://"))):
            return _read(self._machine_wide).assets.get(origin)
        return pin

    def origins(self) -> list[str]:
        return list(_read(self.path).assets)

    def record(self, origin: str, pin: Pin) -> None:
        with self._store.exclusive("lock-file"):
            for path in (self._machine_wide, self.path):
                pins = _read(path).assets
                if pins.get(origin) != pin:
                    updated = LockFile(assets=dict(sorted((pins | {origin: pin}).items())))
                    write_whole(path, updated.text())
                    if path == self.path:
                        say(f"Recorded {origin} in {path}. Commit it, and later runs must match.")


def _read(path: Path) -> LockFile:
    try:
        return LockFile.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except FileNotFoundError:
        return LockFile()
    except ValidationError as error:
        raise InputError(
            f"The lock file {path} cannot be read. {invalid(error)}.",
            "Restore it from version control. If a newer runner wrote it, upgrade.",
        ) from None

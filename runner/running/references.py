"""A reference that the model generates itself is kept in the store, for other runs that need the same one."""

import shutil
from pathlib import Path

from runner.contract.stages import IMAGES_NAME
from runner.session import Session

BATCHES_NAME = "batches"


class KeptReference:
    """It goes back to the stage as unfinished work would, so the stage checks each image against its digest."""

    def __init__(self, session: Session, made_from: object) -> None:
        self._session, self._entry = session, session.cached("prepared", ["reference", made_from])

    def restore(self, stage: Path) -> None:
        if self._entry.is_dir() and not any(stage.glob(f"{BATCHES_NAME}/*")):
            shutil.copytree(self._entry, stage, dirs_exist_ok=True)

    def keep(self, stage: Path, images: Path) -> None:
        if self._session.setup.no_cache or self._entry.exists() or not (stage / BATCHES_NAME).is_dir():
            return
        copy = self._session.store.scratch()
        for name, source in {BATCHES_NAME: stage / BATCHES_NAME, IMAGES_NAME: images}.items():
            if source.is_symlink():
                return
            shutil.copytree(source, copy / name, ignore=_links)
        self._session.store.publish(copy, self._entry)


def _links(folder: str, names: list[str]) -> list[str]:
    """A stage must not get the host to copy other files for it."""
    return [name for name in names if Path(folder, name).is_symlink()]

"""A reference that the model generates itself is kept in the store, for other runs that need the same one."""

import shutil
from pathlib import Path

from runner.contract.stages import BATCHES_NAME, IMAGES_NAME
from runner.session import Session
from runner.store.seals import is_intact, kept_folder


class KeptReference:
    """It goes back to the stage as unfinished work would, so the stage checks each image against its digest."""

    def __init__(self, session: Session, made_from: object) -> None:
        self._session, self._entry = session, session.cached("prepared", ["reference", made_from])

    def restore(self, stage: Path) -> None:
        if not any(stage.glob(f"{BATCHES_NAME}/*")) and is_intact(self._session.store, self._entry):
            shutil.copytree(self._entry, stage, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))

    def keep(self, stage: Path, images: Path) -> None:
        parts = {BATCHES_NAME: stage / BATCHES_NAME, IMAGES_NAME: images}
        if self._session.setup.no_cache or any(part.is_symlink() or not part.is_dir() for part in parts.values()):
            return

        def copy(entry: Path) -> None:
            for name, source in parts.items():
                shutil.copytree(source, entry / name, ignore=_links)

        kept_folder(self._session.store, self._entry, copy)


def _links(folder: str, names: list[str]) -> list[str]:
    """A stage must not get the host to copy other files for it."""
    return [name for name in names if Path(folder, name).is_symlink()]

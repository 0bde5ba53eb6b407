"""Images as Apptainer sandboxes in the store. They need no privilege, FUSE or unpacking to start.

An image's name points to its sandbox, whose files are hard links into unpacked layers: torch is on disk once.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from runner.backends.apptainer_layers import real_folder, stack_layer, unpack_layer
from runner.backends.image_archives import SavedImage
from runner.contract.files import write_whole
from runner.digests import digest_json
from runner.store import Store
from runner.store.gc import remove_unused

AREA = "sandboxes"
# Without overlay support, Apptainer binds only onto what exists.
MOUNT_POINTS = ("dev", "proc", "sys", "tmp", "stage", ".singularity.d", ".singularity.d/libs")


class Sandboxes:
    def __init__(self, store: Store) -> None:
        self._store = store

    def find(self, name: str) -> SavedImage | None:
        try:
            image = SavedImage.model_validate_json(self.pointer(name).read_bytes())
        except FileNotFoundError:
            return None
        return image if self.root(image).is_dir() else None

    def pointer(self, name: str) -> Path:
        return self._store.hold(AREA, f"name-{digest_json(name)[:32]}")

    def root(self, image: SavedImage) -> Path:
        return self._folder(image) / "root"

    def variables(self, image: SavedImage) -> dict[str, str]:
        """What the image's ENV lines set."""
        settings = json.loads((self._folder(image) / "config.json").read_bytes()).get("config") or {}
        return {name: value for name, _, value in (line.partition("=") for line in settings.get("Env") or [])}

    def entries(self, image: SavedImage) -> list[Path]:
        """All that it takes up in the store, but for its name."""
        return [self._folder(image), *map(self._layer, image.layers)]

    def unpack(self, image: SavedImage, open_part: Callable[[str], AbstractContextManager[IO[bytes]]]) -> None:
        if self.root(image).is_dir():
            return
        built = self._store.scratch()
        (built / "root").mkdir()
        with open_part(image.config) as config:
            (built / "config.json").write_bytes(config.read())
        for digest in image.layers:
            if not self._layer(digest).is_dir():
                with open_part(digest) as archive:
                    unpack_layer(archive, unpacked := self._store.scratch())
                self._store.publish(unpacked, self._layer(digest))
            stack_layer(self._layer(digest), built / "root")
        for name in MOUNT_POINTS:
            real_folder(built / "root" / name)
        self._store.publish(built, self._folder(image))

    def name(self, image: SavedImage) -> None:
        write_whole(self.pointer(image.name), image.model_dump_json())

    def prune(self, keep: Iterable[str]) -> list[str]:
        for image in filter(None, map(self.find, keep)):
            self.entries(image)
        names = {
            p: SavedImage.model_validate_json(p.read_bytes()).name for p in self._store.root.glob(f"{AREA}/name-*")
        }
        return [names[entry] for entry in remove_unused(self._store, f"{AREA}/*") if entry in names]

    def _folder(self, image: SavedImage) -> Path:
        return self._store.hold(AREA, f"image-{image.config[:32]}")

    def _layer(self, digest: str) -> Path:
        return self._store.hold(AREA, f"layer-{digest[:32]}")

"""Listing sets of images: ids, content digests, and where each image's bytes are. Nothing is decoded."""

from pathlib import Path

from runner.contract.errors import InputError
from runner.sets.containers import is_container, list_containers
from runner.sets.folders import list_folder
from runner.sets.model import ImageSet, Statistics
from runner.sets.names import is_image
from runner.sets.runs import is_run_folder, list_run
from runner.store import Store


def open_set(store: Store, path: Path) -> ImageSet | Statistics:
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Check the path.")
    found = _read(store, path)
    if isinstance(found, ImageSet) and not found.samples:
        others = f" ({found.skipped} other files were skipped)" if found.skipped else ""
        raise InputError(f"{path} holds no images{others}.", "Check the path. docs/sets.md lists the formats.")
    return found


def _read(store: Store, path: Path) -> ImageSet | Statistics:
    if path.is_dir():
        return list_run(store, path) if is_run_folder(path) else list_folder(store, path)
    if is_image(path.name):
        return list_folder(store, path.parent, only=[path.name])
    if path.suffix.lower() == ".npz":
        from runner.sets.statistics import read_statistics

        if statistics := read_statistics(store, path):
            return statistics
    if not is_container(path.name):
        raise InputError(
            f"{path} is not a kind of set that can be read.",
            "Give a folder, a zip, tar, parquet, NPY or NPZ file, or a CIFAR archive.",
        )
    return list_containers(store, path, [path])

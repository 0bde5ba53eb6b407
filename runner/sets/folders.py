"""Folders of images, nested to any depth, with links followed."""

import os
from functools import cache
from pathlib import Path

from runner.contract.errors import InputError
from runner.contract.samples import Content, Sample
from runner.sets.containers import containers_among, list_containers
from runner.sets.model import MAX_SAMPLES, ImageSet, roots_of
from runner.sets.names import ids_of, is_hidden, is_image, is_tiff, printable
from runner.store import Store
from runner.store.hashing import digest_files


def list_folder(store: Store, folder: Path, only: list[str] | None = None) -> ImageSet:
    """The folder's images in the order of their paths; or just the files named, in their order."""
    root = os.path.realpath(folder)
    if only is None:
        files, hidden = _walk(root)
        names = sorted(filter(is_image, files))
        if not names and (containers := containers_among(sorted(files))):
            return list_containers(store, folder, [folder / name for name in containers])
    else:
        files, hidden, names = _real_paths(root, only), 0, only
    paths = [files[name] for name in names]
    digests = digest_files(store, paths, memory=root, label=f"Hashing {folder}")
    contents = list(map(_content, names, paths, digests))
    samples = [Sample(id, content=content) for id, content in zip(ids_of(names), contents, strict=True)]
    readable = [content.file for content in contents if not content.error]
    return ImageSet(folder, samples, roots_of(root, readable), hidden + len(files) - len(names))


def _real_paths(root: str, names: list[str]) -> dict[str, str]:
    """As `realpath` of each, with each folder resolved once."""
    real_folder = cache(lambda folder: os.path.realpath(f"{root}/{folder}").rstrip("/"))
    paths = (f"{real_folder(folder)}/{file}" for folder, _, file in (name.rpartition("/") for name in names))
    return {name: os.path.realpath(p) if os.path.islink(p) else p for name, p in zip(names, paths, strict=True)}  # noqa: PTH114


def _content(name: str, path: str, digest: str | OSError) -> Content:
    if isinstance(digest, OSError):
        return Content("", "", error=digest.strerror or str(digest))
    if printable(path) != path:
        return Content("", "", error="its path is not UTF-8")
    return Content(path, digest, is_tiff=is_tiff(name))


def _walk(root: str) -> tuple[dict[str, str], int]:
    """Real paths by relative name, and the number of hidden entries."""
    files: dict[str, str] = {}
    hidden = 0
    pending = [("", root, frozenset([root]))]
    while pending:
        prefix, folder, ancestors = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise InputError(f"{folder} cannot be listed: {error.strerror}.", "Check its permissions.") from None
        for entry in entries:
            real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            if is_hidden(entry.name):
                hidden += 1
            elif not (Path(real).is_dir() if entry.is_symlink() else entry.is_dir()):
                files[prefix + entry.name] = real
            elif real not in ancestors and not root.startswith(real + os.sep):
                pending.append((f"{prefix}{entry.name}/", real, ancestors | {real}))
        if len(files) > MAX_SAMPLES:
            raise InputError(f"{root} holds over {MAX_SAMPLES:,} files.", "Score a part of it.")
    return files, hidden

"""A stage cannot write to the store, so it leaves new cache entries in its output, and the host moves them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from runner.contract.files import atomic, write_whole
from runner.contract.messages import NEW_CACHE_NAME
from runner.store import mark_used


def resume_entries(output: Path, cache: Path) -> None:
    """What a killed host left is used again, unless other code or another device made it."""
    label = output / NEW_CACHE_NAME / ".cache"
    if not label.is_file() or label.read_bytes() != cache.name.encode():
        shutil.rmtree(label.parent, ignore_errors=True)
        write_whole(label, cache.name)


def adopt_entries(output: Path, cache: Path, used: Iterable[str]) -> None:
    new = output / NEW_CACHE_NAME
    for path in new.glob("*/[!.]*"):
        if path.is_file() and not path.is_symlink() and path.resolve().is_relative_to(output.resolve()):
            target = cache / path.relative_to(new)
            target.parent.mkdir(exist_ok=True)
            try:
                path.replace(target)
            except OSError:  # Another file system. The entry stays where it is until its copy is whole.
                with atomic(target) as partial:
                    shutil.copyfile(path, partial)
    shutil.rmtree(new, ignore_errors=True)
    for name in used:
        if ".." not in name and not name.startswith("/"):
            mark_used(cache / name)

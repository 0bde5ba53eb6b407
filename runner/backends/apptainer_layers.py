"""An image's layers as folders, and a root file system made of hard links to them.

Nothing here follows a link, so no layer can reach outside its folder. Owners, devices and set-id bits are dropped.
"""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from runner.contract.errors import IntegrityError

# How a layer removes a file of the layers below, or all that a folder held (OCI image specification, layer.md).
WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"


def unpack_layer(archive: IO[bytes], folder: Path) -> None:
    """Symbolic links are made last, once every folder is a real one."""
    links: dict[Path, str] = {}
    folders = {folder}
    try:
        with tarfile.open(fileobj=archive, mode="r|*", bufsize=1 << 18) as layer:
            for member in layer:
                path = _inside(folder, member.name)
                if (parent := path if member.isdir() else path.parent) not in folders:
                    parent.mkdir(parents=True, exist_ok=True)
                    folders.add(parent)
                if member.issym():
                    links[path] = member.linkname
                elif member.islnk() and (original := _inside(folder, member.linkname)) in links:
                    links[path] = links[original]
                elif member.islnk():
                    _link_or_copy(original, path)
                elif member.isfile() and (content := layer.extractfile(member)):
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file, 1 << 18)
                    path.chmod(member.mode & 0o755 | 0o600)
                    os.utime(path, (member.mtime, member.mtime))  # Bytecode is valid only for this time.
        for path, target in links.items():
            path.symlink_to(target)
    except (tarfile.TarError, FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise _refused(str(error)) from None


def stack_layer(layer: Path, root: Path) -> None:
    entries = sorted(os.scandir(layer), key=lambda entry: not entry.name.startswith(WHITEOUT))
    below = set(os.listdir(root))  # noqa: PTH208
    for entry in entries:
        if entry.name.startswith(WHITEOUT):
            for name in below if entry.name == OPAQUE else below & {entry.name.removeprefix(WHITEOUT)}:
                _remove(root / name)
        elif entry.is_dir(follow_symlinks=False):
            stack_layer(Path(entry), real_folder(root / entry.name))
        else:
            if entry.name in below:
                _remove(root / entry.name)
            if entry.is_symlink():
                (root / entry.name).symlink_to(Path(entry).readlink())
            else:
                _link_or_copy(Path(entry), root / entry.name)


def real_folder(path: Path) -> Path:
    """Make it, in place of any file or link."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        path.mkdir()
    return path


def _inside(folder: Path, name: str) -> Path:
    parts = PurePosixPath(name.lstrip("/")).parts
    if ".." in parts:
        raise _refused(f"{name} leaves the image")
    return folder.joinpath(*parts)


def _link_or_copy(original: Path, path: Path) -> None:
    try:
        path.hardlink_to(original)
    except OSError:  # Some cluster file systems link only within a folder.
        shutil.copy2(original, path)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _refused(reason: str) -> IntegrityError:
    return IntegrityError(f"A layer of the image cannot be unpacked: {reason}.", "Build the image again.")

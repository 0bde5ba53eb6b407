"""A user's checkout of research code, as an asset: at its pinned commit, and clean."""

import glob
import shutil
import subprocess
from pathlib import Path

from runner.assets.selection import select
from runner.catalog import builtin_catalog
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, IntegrityError, ResourceError, some_of


def pinned_checkout(field: str, root: Path, revision: str, asset: str) -> AssetSource:
    """Only the tracked files that the catalog's `asset` includes reach a stage."""
    known = builtin_catalog().assets[asset]
    clone = f"Clone {known.git}, and check out {revision}."

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", "--no-optional-locks", "-C", root, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"{field}: {root} is not a git checkout: {' '.join(done.stderr.split())}", clone)
        return done.stdout

    if not shutil.which("git"):
        raise ResourceError(f"{field} is a checkout, which only git can verify.", "Install git.")
    if git("rev-parse", "--show-prefix").strip():
        raise InputError(f"{field}: {root} is not the top of a git checkout.", clone)
    if (head := git("rev-parse", "HEAD").strip()) != revision:
        raise IntegrityError(f"{field}: {root} is at the commit {head}, not {revision}.", "Check that one out.")
    if changes := [line[3:] for line in git("status", "--porcelain", "--untracked-files=all").splitlines()]:
        raise IntegrityError(
            f"{field}: {root} is dirty: {some_of(changes)}.", "Set the changes aside: `git stash --include-untracked`."
        )
    if not (files := select(git("ls-files", "-z").split("\0"), known)):
        raise InputError(f"{field}: {root} holds none of {', '.join(known.include)}.", clone)
    return AssetSource(path=root, include=[glob.escape(file) for file in files])

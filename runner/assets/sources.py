"""The Hub, URLs and git: listing and downloading. Verification is the caller's job.

The network clients take half a second to import, so they load only when something is missing.
"""

import io
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from tqdm import tqdm

from runner.assets.selection import select, visible_files
from runner.catalog import validated
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, ResourceError
from runner.progress import Meter
from runner.text import one_line, without_credentials

HUB_ID = re.compile(r"(?P<hub>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?(?::(?P<file>[^:]+))?")
CHECKPOINT_NAMES = ("model_0.pt", "model.safetensors", "model.pt", "pytorch_model.bin", "diffusion_pytorch_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".py")


def source_from_text(text: str, flag: str) -> AssetSource:
    """A path, or `org/name[@revision][:file]`. What exists on disk wins."""
    path = Path(text).expanduser()
    if path.exists():
        return AssetSource(path=path)
    match = HUB_ID.fullmatch(text)
    if not match or Path(path.parts[0]).exists() or match["hub"].endswith(WEIGHT_SUFFIXES):
        raise InputError(
            f"{flag} {text}: there is no such file or folder.",
            "Give a path, or a Hub id as org/name[@revision][:file].",
        )
    return AssetSource(hub=match["hub"], revision=match["revision"], include=[f for f in [match["file"]] if f])


def checkpoint_from_text(text: str) -> AssetSource:
    """A file, or a folder or Hub repository that holds it under one of the customary names."""
    source = source_from_text(text, "--checkpoint")
    if source.include or (source.path and source.path.is_file()):
        return source
    return source.model_copy(update={"include": ["|".join(CHECKPOINT_NAMES)]})


def source_from_origin(origin: str) -> AssetSource:
    """The reverse of `AssetSource.origin`, for what a lock file or a message names."""
    if repository := re.fullmatch(r"(.*://.*)@([\w./-]+)((?::[^:]+)*)", origin):
        return AssetSource(git=repository[1], revision=repository[2], include=repository[3].split(":")[1:])
    if "://" in origin:
        return validated(AssetSource, {"url": origin}, origin)
    place, *include = origin.split(":")
    hub, _, revision = place.partition("@")
    is_dataset = hub.startswith("datasets/") and hub.count("/") == 2
    fields = {"hub": hub.removeprefix("datasets/") if is_dataset else hub, "dataset": is_dataset}
    return validated(AssetSource, fields | {"revision": revision or None, "include": include}, origin)


@dataclass(frozen=True)
class RemoteFile:
    size: int | None = None
    sha256: str | None = None

    def accepts(self, path: Path, digest: str) -> bool:
        return self.size in (None, path.stat().st_size) and self.sha256 in (None, digest)


@dataclass(frozen=True)
class Listing:
    revision: str | None
    files: dict[str, RemoteFile]


def listing(name: str, source: AssetSource) -> Listing:
    if source.url:
        return Listing(None, {PurePosixPath(urlsplit(source.url).path).name: RemoteFile()})
    if source.git:
        return _git_listing(name, source)
    from huggingface_hub import HfApi, RepoFile

    with network_errors(source, *_unreachable(name, source)):
        api = HfApi()
        revision = api.repo_info(str(source.hub), revision=source.revision, repo_type=_kind(source)).sha
        tree = api.list_repo_tree(str(source.hub), recursive=True, revision=revision, repo_type=_kind(source))
        files = {
            entry.path: RemoteFile(entry.size, entry.lfs.sha256 if entry.lfs else None)
            for entry in tree
            if isinstance(entry, RepoFile) and not entry.path.startswith(".")
        }
    if not (chosen := select(files, source)):
        raise InputError(f"{source.origin} has no such file.", "Check the name after the colon.")
    return Listing(revision, {file: files[file] for file in chosen})


def cached_listing(source: AssetSource) -> Listing | None:
    """What the Hub cache holds of a source, for a first use without a network."""
    if not source.hub:
        return None
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return None
    for repository in repositories:
        for revision in repository.revisions if repository.repo_id == source.hub else ():
            is_wanted = (source.revision or "main") in (revision.commit_hash, *revision.refs)
            if is_wanted and (chosen := select(visible_files(revision.snapshot_path), source)):
                return Listing(revision.commit_hash, dict.fromkeys(chosen, RemoteFile()))
    return None


def remote_sizes(name: str, source: AssetSource) -> dict[str, int] | None:
    if not source.hub:
        return None
    sizes = {file: remote.size for file, remote in listing(name, source).files.items()}
    return None if None in sizes.values() else {file: size or 0 for file, size in sizes.items()}


def in_hub_cache(source: AssetSource, revision: str | None, files: Iterable[str]) -> dict[str, Path]:
    if not source.hub:
        return {}
    from huggingface_hub import try_to_load_from_cache

    found = {f: try_to_load_from_cache(source.hub, f, revision=revision, repo_type=_kind(source)) for f in files}
    return {file: Path(path) for file, path in found.items() if isinstance(path, str)}


def download(
    name: str, source: AssetSource, revision: str | None, sizes: Mapping[str, int | None], folder: Path
) -> None:
    folder.mkdir(exist_ok=True)
    if source.git:
        _git_checkout(name, source, str(revision), folder)
        return
    with network_errors(source, *_unreachable(name, source)), Meter("B") as meter:
        for file, size in sizes.items():
            if source.url:
                _download_url(source.url, folder / file, meter)
            else:
                _download_from_hub(source, revision, file, size or 0, folder, meter)


def _download_url(url: str, target: Path, meter: Meter) -> None:
    import requests

    with requests.get(url, stream=True, timeout=60) as response, target.open("wb") as file:
        response.raise_for_status()
        for block in response.iter_content(1 << 20):
            file.write(block)
            meter.show(target.name, file.tell(), int(response.headers.get("content-length", 0)))


def _download_from_hub(
    source: AssetSource, revision: str | None, file: str, size: int, folder: Path, meter: Meter
) -> None:
    from huggingface_hub import hf_hub_download

    class Forwarded(tqdm):  # type: ignore[type-arg]
        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO())

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            meter.show(file, int(self.n), int(self.total or size))

    hf_hub_download(
        str(source.hub),
        file,
        revision=revision,
        repo_type=_kind(source),
        local_dir=folder,
        tqdm_class=Forwarded,
    )


def _git_listing(name: str, source: AssetSource) -> Listing:
    with tempfile.TemporaryDirectory() as folder:
        commit = _git_checkout(name, source, str(source.revision), Path(folder))
        names = [file for file in visible_files(Path(folder)) if not Path(folder, file).is_symlink()]
        return Listing(commit, dict.fromkeys(select(names, source), RemoteFile()))


def _git_checkout(name: str, source: AssetSource, revision: str, folder: Path) -> str:
    def git(*arguments: str) -> str:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
        if done.returncode:
            failed, remedy = _unreachable(name, source)
            raise ResourceError(f"{failed}: {without_credentials(done.stderr.strip())}", remedy)
        return done.stdout.strip()

    if not shutil.which("git"):
        raise ResourceError(f"The asset {name} comes from a git repository.", "Install git.")
    git("init", "--quiet")
    git("fetch", "--quiet", "--depth=1", str(source.git), revision)
    git(
        "-c",
        "core.symlinks=false",
        "-c",
        "core.autocrlf=false",
        "checkout",
        "--quiet",
        "--force",
        "FETCH_HEAD",
    )
    return git("rev-parse", "HEAD")


def _kind(source: AssetSource) -> str:
    return "dataset" if source.dataset else "model"


@contextmanager
def network_errors(source: AssetSource, failed: str, remedy: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{source.hub} is gated.",
            f"Accept its terms at huggingface.co/{source.hub}, then run `hf auth login`.",
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{source.origin} is neither a path here nor on the Hub.",
            "Check the name and revision. For a private repository, run `hf auth login`.",
        ) from None
    except (OSError, httpx2.HTTPError, errors.EntryNotFoundError) as error:
        raise ResourceError(f"{failed}: {without_credentials(one_line(error))[:300]}", remedy) from None


def _unreachable(name: str, source: AssetSource) -> tuple[str, str]:
    return (
        f"The asset {name} could not be fetched from {source.origin}",
        f"Check the network and proxy and run the command again, or pass --asset {name}=PATH.",
    )

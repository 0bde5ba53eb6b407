"""Assets: from a name to verified files on this machine."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runner.assets import sources
from runner.assets.lock import Lock, Pin
from runner.assets.selection import local_files
from runner.catalog import builtin_catalog, look_up
from runner.catalog.models import AssetSource, FilePin
from runner.contract.errors import InputError, IntegrityError, ResourceError, some_of
from runner.contract.files import atomic
from runner.digests import digest_json
from runner.options import Fetching
from runner.progress import say
from runner.store import Store, require_space
from runner.store.hashing import digest_files, digest_one


@dataclass(frozen=True)
class Asset:
    name: str
    files: dict[str, Path]
    digests: dict[str, str]
    source: str
    # pinned: our manifest's content. locked: the lock file's. supplied: neither.
    standing: Literal["pinned", "locked", "supplied"]
    revision: str | None = None

    @property
    def digest(self) -> str:
        """A single file's own digest, whatever its name; otherwise a digest of names and contents."""
        return next(iter(self.digests.values())) if len(self.digests) == 1 else digest_json(self.digests)

    @property
    def file(self) -> Path:
        if len(self.files) != 1:
            raise InputError(
                f"The asset {self.name} must be one file, and has {len(self.files)}.",
                f"Pass --asset {self.name}=FILE.",
            )
        return next(iter(self.files.values()))

    def describe(self) -> dict[str, str]:
        return {"digest": self.digest, "source": self.source, "standing": self.standing}


def blob_path(store: Store, sha256: str) -> Path:
    return store.hold("assets", sha256) / "content"


class Assets:
    def __init__(self, store: Store, known: Mapping[str, AssetSource], options: Fetching) -> None:
        self._store, self._offline = store, options.offline
        self._lock = Lock(options.lock, store)
        self.ready: dict[str, Asset] = {}
        self.known = dict(known)
        self.supplied: dict[str, Path] = {}
        for pair in options.asset or []:
            name, _, path = pair.partition("=")
            if not path:
                raise InputError(f"--asset {pair!r} has no path.", "Write it as --asset NAME=PATH.")
            look_up("asset", name, self.known)
            self.supplied[name] = Path(path).expanduser()
        for name in self.known:
            if (local := self.local_path(name)) and not local.exists():
                raise InputError(f"The asset {name} is not at {local}.", "Check the path.")

    def local_path(self, name: str) -> Path | None:
        return self.supplied.get(name) or self.known[name].path

    def pin(self, name: str) -> Pin | None:
        source = self.known[name]
        if source.files:
            return Pin(revision=source.revision, files=source.files)
        return self._lock.find(source.origin, anywhere=self._offline)

    def is_present(self, name: str) -> bool:
        if self.local_path(name):
            return True
        pin = self.pin(name)
        return pin is not None and all(self._blob(file).exists() for file in pin.files.values())

    def sizes(self, name: str) -> dict[str, int] | None:
        """Bytes by file, from metadata alone. None where the source does not say."""
        source = self.known[name]
        if path := self.local_path(name):
            return {file: real.stat().st_size for file, real in local_files(name, path, source).items()}
        if pin := self.pin(name):
            return {file: pinned.size for file, pinned in pin.files.items()}
        try:
            return None if self._offline else sources.remote_sizes(name, source)
        except ResourceError:
            return None  # The download will say what is wrong with the network.

    def require(self, names: Iterable[str]) -> dict[str, Asset]:
        """Fetch what is missing and verify everything. Offline, all that is missing is named at once."""
        wanted = list(dict.fromkeys(names))
        missing = []
        # Local files first: a mistake there should not cost a download.
        for name in sorted(wanted, key=lambda name: not self.is_present(name)):
            if name not in self.ready:
                if asset := self.fetch(name):
                    self.ready[name] = asset
                else:
                    missing.append(name)
        if missing:
            listed = "; ".join(f"{name} ({self.known[name].origin})" for name in missing)
            raise ResourceError(
                f"Offline, and these assets are not on this machine: {listed}.",
                f"With a network, run `runner assets fetch {' '.join(map(self._public_name, missing))}` "
                "or this command without --offline. Or pass --asset NAME=PATH.",
            )
        return {name: self.ready[name] for name in wanted}

    def fetch(self, name: str, *, rehash: bool = False, repair: bool = False) -> Asset | None:
        source = self.known[name]
        if path := self.local_path(name):
            return self._from_path(name, path, rehash)
        with self._store.exclusive(f"asset-{digest_json(source.origin)[:16]}"):
            pin = self.pin(name) or self._first_fetch(name)
            if pin is None:
                return None
            damaged = [file for file, pinned in pin.files.items() if self._is_damaged(pinned, rehash)]
            if damaged and not repair:
                raise IntegrityError(
                    f"The asset {name} has changed since it was verified: {some_of(damaged)}.",
                    f"Run `runner assets fetch {self._public_name(name)}` to fetch it again.",
                )
            absent = [f for f, pinned in pin.files.items() if f in damaged or not self._blob(pinned).exists()]
            if absent and not self._bring(name, pin, absent):
                return None
        if not source.files and not self._offline:
            self._lock.record(source.origin, pin)
        return Asset(
            name,
            {file: self._blob(pinned).resolve() for file, pinned in pin.files.items()},
            {file: pinned.sha256 for file, pinned in pin.files.items()},
            f"{source.hub}@{pin.revision}" if source.hub else source.origin,
            "pinned" if source.files else "locked",
            pin.revision,
        )

    def _public_name(self, name: str) -> str:
        """What `runner assets` knows it by: a name like `model` means something only to one command."""
        return name if name in builtin_catalog().assets else shlex.quote(self.known[name].origin)

    def _blob(self, pinned: FilePin) -> Path:
        return blob_path(self._store, pinned.sha256)

    def _is_damaged(self, pinned: FilePin, rehash: bool) -> bool:
        blob = self._blob(pinned)
        return blob.exists() and digest_one(self._store, blob, rehash=rehash) != pinned.sha256

    def _from_path(self, name: str, path: Path, rehash: bool) -> Asset:
        source = self.known[name]
        files = local_files(name, path, source)
        paths = [str(real) for real in files.values()]
        answers = digest_files(
            self._store, paths, memory=f"asset {path.resolve()}", label=f"Hashing {name}", rehash=rehash
        )
        digests = {}
        for file, answer in zip(files, answers, strict=True):
            if isinstance(answer, OSError):
                raise InputError(f"The asset {name} cannot be read: {answer}.", "Check its permissions.")
            digests[file] = answer
        pin = self.pin(name)
        expected = {file: pinned.sha256 for file, pinned in pin.files.items()} if pin else {}
        same = digests == expected or (len(digests) == 1 and list(digests.values()) == list(expected.values()))
        if source.files and source.path and not same and name not in self.supplied:
            raise IntegrityError(
                f"The asset {name} at {path} differs from its pin.",
                f"Restore it, or pass --asset {name}={path} to use it as it is.",
            )
        prefix = source.sha256_prefix
        same = same or (bool(prefix) and all(digest.startswith(prefix) for digest in digests.values()))
        standing: Literal["pinned", "locked"] = "pinned" if source.files else "locked"
        return Asset(name, files, digests, path.resolve().name, standing if same else "supplied")

    def _first_fetch(self, name: str) -> Pin | None:
        """Take what an unpinned source holds now, and make that its pin."""
        source = self.known[name]
        listing = sources.cached_listing(source) if self._offline else sources.listing(name, source)
        if listing is None:
            return None
        files = {}
        reusable = {
            file: path
            for file, path in sources.in_hub_cache(source, listing.revision, listing.files).items()
            if self._offline or listing.files[file].accepts(path, digest_one(self._store, path))
        }
        sizes = {file: remote.size for file, remote in listing.files.items() if file not in reusable}
        for file, path in (reusable | self._download(name, listing.revision, sizes)).items():
            digest = digest_one(self._store, path)
            if not digest.startswith(source.sha256_prefix) or not listing.files[file].accepts(path, digest):
                raise self._wrong_download(name, file, path)
            files[file] = FilePin(sha256=digest, size=path.stat().st_size)
            self._adopt(path, files[file], link=file in reusable)
        return Pin(revision=listing.revision, files=dict(sorted(files.items())))

    def _bring(self, name: str, pin: Pin, files: list[str]) -> bool:
        """Put pinned files into the store, from the Hub cache where it has them whole."""
        cached = sources.in_hub_cache(self.known[name], pin.revision, files)
        sizes: dict[str, int | None] = {}
        for file in files:
            if file in cached and digest_one(self._store, cached[file]) == pin.files[file].sha256:
                self._adopt(cached[file], pin.files[file], link=True)
            else:
                sizes[file] = pin.files[file].size
        if sizes and self._offline:
            return False
        for file, path in self._download(name, pin.revision, sizes).items():
            if digest_one(self._store, path) != pin.files[file].sha256:
                raise self._wrong_download(name, file, path)
            self._adopt(path, pin.files[file], link=False)
        return True

    def _download(self, name: str, revision: str | None, sizes: Mapping[str, int | None]) -> dict[str, Path]:
        if not sizes:
            return {}
        source = self.known[name]
        # Named by the source, so that an interrupted download goes on where it stopped.
        folder = self._store.hold("downloads", digest_json([source.origin, revision])[:16])
        require_space(folder, sum(size or 0 for size in sizes.values()), f"the asset {name}")
        say(f"Fetching {name} from {source.origin} (licence: {source.licence})")
        sources.download(name, source, revision, sizes, folder)
        return {file: folder / file for file in sizes}

    def _adopt(self, path: Path, pinned: FilePin, *, link: bool) -> None:
        with atomic(self._blob(pinned)) as partial:
            if link:
                partial.symlink_to(path.resolve())
            else:
                path.rename(partial)

    def _wrong_download(self, name: str, file: str, path: Path) -> IntegrityError:
        path.unlink()
        return IntegrityError(
            f"The asset {name} is not what was expected: {file} from {self.known[name].origin} has another digest.",
            f"Try again. If the source has changed on purpose, remove its entry from {self._lock.path}, "
            f"or pass --asset {name}=PATH.",
        )

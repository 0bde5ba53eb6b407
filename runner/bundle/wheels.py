"""From a lock to the wheels that it comes to on the target, whatever machine this is.

uv applies the markers and lists each package's files. It has no command that downloads them, so that is done here.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from runner.backends.environments import EXACTLY_AS_LOCKED, Layer
from runner.bundle.target import MACOS, Target
from runner.contract.errors import InputError, IntegrityError, ResourceError
from runner.contract.files import atomic
from runner.digests import digest_json
from runner.options import Setup
from runner.progress import Meter, say
from runner.store import Store, require_space
from runner.store.hashing import digest_one
from runner.text import without_credentials

INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


@dataclass(frozen=True)
class _File:
    name: str
    url: str
    sha256: str | None
    size: int


class Wheelhouse:
    def __init__(self, store: Store, setup: Setup, target: Target) -> None:
        self._store, self._setup, self._target = store, setup, target
        self._ranks = {tag: rank for rank, tag in reversed(list(enumerate(target.wheel_tags())))}
        self._web = requests.Session()
        self._found: dict[Layer, list[Path]] = {}

    def resolve(self, requirements: Sequence[str], preferred: Sequence[str]) -> Layer:
        """Lock requirements for the target, at the `preferred` versions where it can have them."""
        folder = self._store.scratch()
        (folder / "wanted.in").write_text("\n".join(requirements))
        (folder / "lock.txt").write_text("\n".join(preferred))
        self._compile(folder, "wanted.in", "--output-file=lock.txt", "--generate-hashes", "--no-annotate")
        return Layer("runner", "", (folder / "lock.txt").read_text())

    def wheels(self, layer: Layer) -> list[Path]:
        if layer not in self._found:
            folder = self._store.scratch()
            (folder / "lock.txt").write_text(layer.lock)
            options = ["--no-deps"] if layer.install_options == EXACTLY_AS_LOCKED else layer.install_options
            self._compile(folder, "lock.txt", "--output-file=pylock.toml", *options)
            packages = tomllib.loads((folder / "pylock.toml").read_text()).get("packages", [])
            allowed = set(re.findall(r"--hash=sha256:(\w+)", layer.lock))
            files = [self._choose(package, allowed, folder) for package in packages]
            self._found[layer] = [self._as_wheel(self._fetch(file, allowed)) for file in files]
        return self._found[layer]

    def _choose(self, package: dict[str, Any], allowed: set[str], folder: Path) -> _File:
        """The best wheel that the lock allows, or else the source."""
        entries = [*package.get("wheels", []), *(package[key] for key in ("archive", "sdist") if key in package)]
        files = [_file(entry, folder) for entry in entries]
        locked = [file for file in files if not (allowed and file.sha256) or file.sha256 in allowed]
        if not files:
            raise InputError(f"The requirement {package['name']} is no wheel or source archive.", "Name a release.")
        if not locked:
            raise _not_as_locked(files[0].name)
        return min(locked, key=lambda file: self._rank(file.name))

    def _rank(self, name: str) -> int:
        worst = len(self._ranks) + 1
        if not name.endswith(".whl"):
            return worst
        return min(self._ranks.get(tag, worst + 1) for tag in parse_wheel_filename(name)[3])

    def _fetch(self, file: _File, allowed: set[str]) -> Path:
        path = self._store.hold("downloads", f"package-{digest_json(file.sha256 or file.url)[:32]}") / file.name
        if not path.exists():
            require_space(path, file.size, file.name)
            with atomic(path) as partial:
                self._download(file, partial)
        digest = digest_one(self._store, path)
        if file.sha256 not in (None, digest) or (allowed and digest not in allowed):
            path.unlink()
            raise _not_as_locked(file.name)
        return path

    def _download(self, file: _File, path: Path) -> None:
        if file.url.startswith("file:"):
            shutil.copyfile(unquote(urlsplit(file.url).path), path)
            return
        if self._setup.offline:
            raise ResourceError(f"Offline, and {file.name} is not on this machine.", "Leave out --offline.")
        trusted = str(self._setup.ca_cert or os.environ.get("SSL_CERT_FILE", "")) or True
        try:
            response = self._web.get(file.url, stream=True, timeout=180, verify=trusted, auth=_login(file.url))
            with response, path.open("wb") as target, Meter("B") as meter:
                response.raise_for_status()
                for block in response.iter_content(1 << 20):
                    target.write(block)
                    meter.show(file.name, target.tell(), file.size)
        except requests.RequestException as error:
            raise ResourceError(
                f"{file.name} could not be fetched: {without_credentials(str(error))}",
                "Check the network, and run the command again; what was fetched is kept.",
            ) from None

    def _as_wheel(self, path: Path) -> Path:
        """A source archive is built here, since the site could not fetch the tools that build it."""
        if path.suffix != ".whl":
            built = path.with_name(f"for-{self._target.platform}-{self._target.python}")
            if not built.exists():
                say(f"Building a wheel from {path.name}")
                folder = self._store.scratch()
                self._uv(folder, "build", "--wheel", f"--python={sys.executable}", "--out-dir=.", str(path))
                self._store.publish(folder, built)
            [path] = built.glob("*.whl")
        if self._rank(path.name) > len(self._ranks):
            raise InputError(
                f"{path.name} is all that this machine can get or build, and it does not run on {self._target}.",
                "Create the bundle on such a machine, or use --backend docker.",
            )
        return path

    def _compile(self, folder: Path, *arguments: str) -> None:
        self._uv(folder, "pip", "compile", *arguments, "--no-header", *self._target.uv_arguments)

    def _uv(self, folder: Path, *arguments: str) -> None:
        variables = {"MACOSX_DEPLOYMENT_TARGET": f"{MACOS}.0", "UV_PYTHON": sys.executable}
        variables |= {"SSL_CERT_FILE": str(self._setup.ca_cert.absolute())} if self._setup.ca_cert else {}
        command = [find_uv_bin(), *arguments, "--quiet", *["--offline"] * self._setup.offline]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            raise ResourceError(
                f"The packages for {self._target} cannot be had:\n{without_credentials(done.stderr.strip())}",
                "Check the network, --platform and --python-version. Behind a proxy with its own CA, pass --ca-cert.",
            )


def _file(entry: dict[str, Any], folder: Path) -> _File:
    url = entry.get("url") or (folder / entry["path"]).resolve().as_uri()
    name = PurePosixPath(entry.get("name") or unquote(urlsplit(url).path)).name
    return _File(name, url, entry.get("hashes", {}).get("sha256"), entry.get("size", 0))


def _login(url: str) -> tuple[str, str] | None:
    """uv leaves an index's credentials out of the addresses that it lists. They go to that index's host alone."""
    wanted = urlsplit(url)
    for text in (text for name in INDEX_VARIABLES for text in os.environ.get(name, "").split()):
        index = urlsplit(re.sub(r"^[\w.-]+=", "", text))
        if index.username and (index.scheme, index.hostname, index.port) == (
            wanted.scheme,
            wanted.hostname,
            wanted.port,
        ):
            return unquote(index.username), unquote(index.password or "")
    return None


def _not_as_locked(name: str) -> IntegrityError:
    return IntegrityError(f"{name} does not have the digest in its lock.", "Check the package index, and try again.")

"""Stages as processes on this machine, in virtual environments that uv builds from the locks."""

import os
import shutil
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from uv import find_uv_bin

from runner.backends.base import OUTPUT, WORKER_ARGUMENTS, Backend, Launch, Process, stage_variables
from runner.backends.environments import TORCH_BYTES, Environment
from runner.backends.process import Child
from runner.contract.errors import InputError, ResourceError
from runner.digests import digest_json
from runner.options import Building
from runner.progress import say
from runner.store import Store, require_space
from runner.store.gc import remove_unused

# Nothing else is passed on, so tokens and credentials in the caller's environment stay there.
INHERITED = ("PATH", "LD_LIBRARY_PATH", "CC", "CXX", "CUDA_HOME")
LIST_PACKAGES = (
    "import sys, importlib.metadata as m;print(sys.version, sorted(f'{d.name} {d.version}' for d in m.distributions()))"
)


class LocalBackend(Backend):
    name = "local"

    def __init__(self, store: Store, options: Building, interpreters: dict[str, Path]) -> None:
        self._store, self._options, self._interpreters = store, options, interpreters
        self._given_identities: dict[Path, str] = {}

    def identity(self, environment: Environment) -> str:
        if (python := self._given(environment)) is None:
            return digest_json([environment.lock_digest, sys.version_info[:2]])
        if python not in self._given_identities:
            listed = subprocess.run([python, "-P", "-c", LIST_PACKAGES], capture_output=True, text=True)
            if listed.returncode or not listed.stdout:
                raise InputError(f"--python {python} is not Python 3.11 or later.", "Give another interpreter.")
            self._given_identities[python] = digest_json(listed.stdout)
        return self._given_identities[python]

    def follows_lock(self, environment: Environment) -> bool:
        return self._given(environment) is None

    def is_built(self, environment: Environment) -> bool:
        if self._given(environment):
            return True
        return (self.folder(environment) / "complete").exists() and self.python(environment).exists()

    def python(self, environment: Environment) -> Path:
        return self._given(environment) or self.folder(environment) / "bin" / "python"

    def build(self, environment: Environment, wheels: Sequence[Path] | None = None) -> None:
        """From its locks, or with no network from the `wheels` that they come to, which lie in one folder."""
        folder = self.folder(environment)
        with self._store.exclusive(folder.name):
            if self.is_built(environment):
                return
            if wheels is None and environment.has_torch and not any(folder.parent.glob("*/lib/*/site-packages/torch")):
                require_space(folder, TORCH_BYTES, "torch")
            say(f"Building the {environment.name} environment in {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            # The cache lies beside the wheels: environments share files through it, and it goes with them.
            alone = ["--offline", "--no-config", f"--cache-dir={wheels[0].parent / 'cache'}"] if wheels else []
            self._uv("venv", "--quiet", *alone, "--python", sys.executable, folder)
            if wheels:
                options = ["--quiet", "--no-index", "--no-deps", "--compile-bytecode", "--link-mode=hardlink"]
                self._uv("pip", "install", *alone, "--python", folder, *options, *wheels)
            for layer in environment.layers if wheels is None else ():
                lock = folder / f"{layer.name}.txt"
                lock.write_text(layer.lock)
                options = [*layer.install_options, "--compile-bytecode"]
                self._uv("pip", "install", "--python", folder, *options, "-r", lock)
            (folder / "complete").touch()

    def prune(self, keep: list[Environment]) -> list[str]:
        for environment in keep:
            self.folder(environment)
        return [entry.name for entry in remove_unused(self._store, "environments/*")]

    def start(self, launch: Launch, request: str, log: BinaryIO) -> Process:
        child = Child()
        view = child.scratch / "stage"
        for name, path in (launch.mounts | {OUTPUT: launch.output}).items():
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            (view / name).symlink_to(path.absolute())
        variables = {name: os.environ[name] for name in INHERITED if name in os.environ}
        variables |= stage_variables(launch, str(view), str(child.scratch))
        variables |= {
            "CUDA_VISIBLE_DEVICES": launch.hardware.uuid or "",
            "PYTHONUSERBASE": site.getuserbase(),
        }
        child.start([self.python(launch.environment), *WORKER_ARGUMENTS, request], view, variables, log)
        return child

    def _given(self, environment: Environment) -> Path | None:
        python = self._interpreters.get(environment.name) or self._interpreters.get("")
        if environment.command or (environment.image and not python):
            raise InputError(
                f"This stage runs in the image {environment.image}.",
                "Use --backend docker or apptainer"
                + ("." if environment.command else f", or --python {environment.name}=PATH."),
            )
        return python

    def folder(self, environment: Environment) -> Path:
        return self._store.hold("environments", f"{environment.name}-{self.identity(environment)[:16]}")

    def _uv(self, *arguments: str | Path) -> None:
        certificates = {"SSL_CERT_FILE": str(self._options.ca_cert)} if self._options.ca_cert else {}
        # uv shows its own progress and errors. Standard output is kept for results.
        if subprocess.run([find_uv_bin(), *arguments], env=os.environ | certificates, stdout=2).returncode:
            raise ResourceError(
                "The environment could not be built; uv's message is above.",
                "Check the network and the disk. Behind a proxy with its own CA, pass --ca-cert.",
            )

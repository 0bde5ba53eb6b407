"""What one command holds while it works: the store, assets, a backend and a device."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.assets import Asset, Assets
from runner.backends import choose_backend
from runner.backends.base import CODE, Backend, Launch
from runner.backends.code import worker_code
from runner.backends.environments import Environment, load_environment
from runner.backends.worker import Worker
from runner.catalog import builtin_catalog
from runner.catalog.models import AssetSource
from runner.contract.errors import ResourceError
from runner.contract.files import atomic
from runner.contract.messages import NEW_CACHE_NAME, RESULT_NAME, MountedAsset, Result
from runner.digests import digest_json
from runner.hardware import Hardware, check_driver, choose_device
from runner.options import Setup, byte_size
from runner.store import Store, mark_used

# An asset with more files than this is mounted as the folder that holds them.
MAX_FILE_MOUNTS = 200


class Session:
    def __init__(self, store: Store, setup: Setup, assets: Mapping[str, AssetSource] | None = None) -> None:
        self.store, self.setup = store, setup
        self.assets = Assets(store, builtin_catalog().assets | dict(assets or {}), setup)
        self._memory = byte_size(setup.memory, "--memory") if setup.memory else None

    @cached_property
    def backend(self) -> Backend:
        return choose_backend(self.store, self.setup, self.setup.python)

    @cached_property
    def hardware(self) -> Hardware:
        return choose_device(self.setup.device, apple_gpu_reachable=self.backend.name == "local")

    @cached_property
    def code(self) -> tuple[str, Path]:
        return worker_code(self.store)

    def environment(self, name: str) -> Environment:
        return load_environment(name, self.setup.torch_backend)

    def provide(self, assets: Iterable[str], environments: Iterable[Environment]) -> dict[str, Asset]:
        """Fetch, verify and build all that a command's stages need, before the first of them starts."""
        missing = []
        for environment in environments:
            if environment.has_torch and self.backend.follows_lock(environment) and not self.setup.torch_backend:
                check_driver(self.hardware)
            if not self.backend.is_built(environment):
                missing.append(environment)
        unbuilt = None
        if missing and self.setup.offline:
            names = " ".join(environment.image or environment.name for environment in missing)
            unbuilt = ResourceError(
                f"Offline, and these environments are not built: {names}.",
                f"With a network, run `runner images build {names} --backend {self.backend.name}`.",
            )
        try:
            ready = self.assets.require(assets)
        except ResourceError as error:
            if unbuilt is None:
                raise
            raise ResourceError(f"{error.cause} {unbuilt.cause}", f"{error.remedy} {unbuilt.remedy}") from None
        if unbuilt:
            raise unbuilt
        for environment in missing:
            self.backend.build(environment)
        return ready

    def conditions(self, environment: Environment) -> dict[str, str]:
        """Beside its inputs, what decides a stage's numbers."""
        return {
            "backend": self.backend.name,
            "environment": self.backend.identity(environment),
            "code": self.code[0],
            "device": self.hardware.name,
        }

    def provenance(self, environment: Environment, result: Result, seconds: float) -> dict[str, Any]:
        return {
            "environment": self.backend.identity(environment),
            "lock": environment.lock_digest if self.backend.follows_lock(environment) else None,
            "code": self.code[0],
            "versions": result.versions,
            "seconds": round(seconds, 2),
        }

    def cached(self, area: str, key: Any) -> Path:
        """An entry named by content. With --no-cache, it lasts only as long as this command."""
        name = digest_json(key)[:32]
        return self._throwaway / f"{area}-{name}" if self.setup.no_cache else self.store.hold(area, name)

    @cached_property
    def _throwaway(self) -> Path:
        return self.store.scratch()

    @contextmanager
    def worker(
        self,
        environment: Environment,
        output: Path,
        assets: Mapping[str, Asset],
        inputs: Mapping[str, Path] | None = None,
        *,
        cache_key: object = None,
    ) -> Iterator[Worker]:
        """A stage process that sees only these assets and inputs. What it leaves for the cache is kept."""
        cache = self.cached("cache", [self.conditions(environment), cache_key])
        cache.mkdir(exist_ok=True)
        mounts = {CODE: self.code[1], "cache": cache, **(inputs or {})}
        for role, asset in assets.items():
            folder = self.assets.local_path(asset.name)
            if folder and len(asset.files) > MAX_FILE_MOUNTS:
                mounts[f"assets/{role}"] = folder
            else:
                mounts |= {f"assets/{role}/{file}": path for file, path in asset.files.items()}
        hardware = self.hardware if environment.has_torch else Hardware("cpu", "")
        launch = Launch(environment, mounts, output, hardware, self._memory)
        try:
            with closing(Worker(self.backend, launch)) as worker:
                yield worker
        finally:
            _adopt_cache(output, cache)


def mounted(assets: Mapping[str, Asset]) -> dict[str, MountedAsset]:
    return {role: MountedAsset(folder=f"assets/{role}", digest=asset.digest) for role, asset in assets.items()}


def _adopt_cache(output: Path, cache: Path) -> None:
    """A stage cannot write to the store, so it leaves new entries in its output; after a failure too."""
    new = output / NEW_CACHE_NAME
    for path in new.glob("*/[!.]*"):
        if path.is_file() and path.resolve().is_relative_to(output.resolve()):
            with atomic(cache / path.relative_to(new)) as partial:
                shutil.move(path, partial)
    shutil.rmtree(new, ignore_errors=True)
    try:
        used = Result.model_validate_json((output / RESULT_NAME).read_bytes()).cache_used
    except (OSError, ValueError):
        return
    for name in used:
        if ".." not in name and not name.startswith("/"):
            mark_used(cache / name)

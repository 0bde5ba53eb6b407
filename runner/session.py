"""What one command holds while it works: the store, assets, a backend and a device."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.assets import Asset, Assets
from runner.backends import choose_backend
from runner.backends.base import CODE, Backend, Launch
from runner.backends.code import worker_code
from runner.backends.environments import Environment, load_environment, not_built
from runner.backends.worker import Worker
from runner.catalog import builtin_catalog
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, ResourceError, all_at_once
from runner.contract.messages import MountedAsset, Request, Result
from runner.digests import digest_json
from runner.execution import Answers, Assignment, Executor
from runner.execution.here import Here
from runner.execution.shards import shard_names
from runner.hardware import Hardware, check_driver
from runner.options import Setup, Spreading, byte_size
from runner.progress import Meter, say
from runner.store import Store
from runner.store.stage_cache import adopt_entries, resume_entries

# An asset with more files than this is mounted as the folder that holds them.
MAX_FILE_MOUNTS = 200
DEFAULT_STALL_SECONDS = 3600
CACHE = "cache"


class Session:
    def __init__(
        self,
        store: Store,
        setup: Setup,
        assets: Mapping[str, AssetSource] | None = None,
        spreading: Spreading | None = None,
    ) -> None:
        self.store, self.spreading = store, spreading or Spreading()
        self.setup = _for_cluster(setup) if self.spreading.executor == "slurm" else setup
        self.assets = Assets(store, builtin_catalog().assets | dict(assets or {}), setup)
        self._memory = byte_size(setup.memory, "--memory") if setup.memory else None

    @cached_property
    def backend(self) -> Backend:
        return choose_backend(self.store, self.setup, self.setup.python)

    @cached_property
    def _executor(self) -> Executor:
        if self.spreading.executor == "here":
            return Here(self.backend, self.setup.device, self.spreading)
        from runner.execution.slurm import Slurm

        return Slurm(self.store, self.setup, self.spreading)

    @cached_property
    def hardware(self) -> Hardware:
        return self._executor.devices[0]

    def shards(self, pieces: int) -> list[str]:
        """The names of the shards for that many pieces of work."""
        return shard_names(min(len(self._executor.devices), pieces))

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
        unbuilt = not_built(missing, self.backend.name) if missing and self.setup.offline else None
        try:
            ready = self.assets.require(assets)
        except ResourceError as error:
            if unbuilt is None:
                raise
            raise all_at_once([error, unbuilt]) from None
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

    def execute(
        self,
        environment: Environment,
        output: Path,
        assets: Mapping[str, Asset],
        requests: Mapping[str, dict[str, Request]],
        inputs: Mapping[str, Path] | None = None,
        *,
        cache_key: object = None,
    ) -> Answers:
        """A stage process for each shard, with its requests by folder. What they leave for the cache is kept."""
        launch = self._launch(environment, output, assets, inputs, cache_key)
        devices = self._executor.devices if environment.has_torch else [launch.hardware] * len(requests)
        assignments = [
            Assignment(replace(launch, hardware=device, shard=shard, shares_cores=len(requests) > 1), asked)
            for (shard, asked), device in zip(requests.items(), devices, strict=False)
        ]
        answers: Answers = {}
        resume_entries(output, launch.mounts[CACHE])
        try:
            with Meter() as meter:
                answers = self._executor.execute(assignments, lambda p: meter.show(p.label, p.done, p.total))
        finally:
            adopt_entries(output, launch.mounts[CACHE], {n for a in answers.values() for n in a.result.cache_used})
        return answers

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
        """A stage process on this machine, for a caller who asks one thing at a time."""
        launch = self._launch(environment, output, assets, inputs, cache_key)
        worker = Worker(self.backend, launch)
        try:
            with closing(worker):
                yield worker
        finally:
            adopt_entries(output, launch.mounts[CACHE], worker.cache_used)

    def _launch(
        self,
        environment: Environment,
        output: Path,
        assets: Mapping[str, Asset],
        inputs: Mapping[str, Path] | None,
        cache_key: object,
    ) -> Launch:
        """A stage sees only these assets and inputs."""
        cache = self.cached("cache", [self.conditions(environment), cache_key])
        cache.mkdir(exist_ok=True)
        mounts = {CODE: self.code[1], CACHE: cache, **(inputs or {})}
        for role, asset in assets.items():
            folder = self.assets.local_path(asset.name)
            if folder and len(asset.files) > MAX_FILE_MOUNTS:
                mounts[f"assets/{role}"] = folder
            else:
                mounts |= {f"assets/{role}/{file}": path for file, path in asset.files.items()}
        hardware = self.hardware if environment.has_torch else Hardware("cpu", "")
        if (stall_seconds := self.setup.stall_timeout) is None:
            # Someone else's command need not report progress at all.
            stall_seconds = 0 if environment.command else DEFAULT_STALL_SECONDS
        return Launch(environment, mounts, output.absolute(), hardware, self._memory, stall_seconds)


def mounted(assets: Mapping[str, Asset]) -> dict[str, MountedAsset]:
    return {role: MountedAsset(folder=f"assets/{role}", digest=asset.digest) for role, asset in assets.items()}


def _for_cluster(setup: Setup) -> Setup:
    """An engine that answers on the login node says nothing of the other nodes."""
    if setup.backend == "docker":
        raise InputError("Slurm's jobs do not run through Docker.", "Pass --backend apptainer or --backend local.")
    if setup.backend is None:
        say("Slurm's jobs run in local virtual environments. For containers, pass --backend apptainer.")
    return replace(setup, backend=setup.backend or "local")

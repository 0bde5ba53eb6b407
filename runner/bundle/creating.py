"""`runner.bundle.create`: gather what some runs need, then pack it in one pass."""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from runner.backends import choose_backend
from runner.backends.environments import Environment, not_built
from runner.bundle import licences, own_wheel
from runner.bundle.archive import MAX_MEMBERS, Writer, too_many_files
from runner.bundle.credentials import MAX_SEARCHED_BYTES, Credentials
from runner.bundle.disk import disk_errors
from runner.bundle.index import BackendName, Index, Item, WheelSet
from runner.bundle.needs import Needs, options_by_task
from runner.bundle.target import Platform, Target, this_python
from runner.bundle.verifying import Bundle, described
from runner.contract.errors import InputError, IntegrityError, all_at_once
from runner.contract.files import atomic
from runner.options import Setup, invalid, take
from runner.progress import Meter, say
from runner.store import Store, require_space

Tasks = str | Path | Sequence[str | Path] | Mapping[str, Mapping[str, Any]]
IMAGE_LICENCE = "its system packages' own, in /usr/share/doc; its Python packages are listed here"


def create(
    file: str | Path,
    task: Tasks,
    *,
    platform: Platform = "linux-x86_64",
    python_version: str | None = None,
    **options: Any,
) -> Bundle:
    """Pack all that runs of these tasks need into `file`.

    Takes the keywords of `runner.run`, each for the tasks that have it. `task` may also map each task to its own.
    """
    path, target = Path(file).expanduser(), _target(platform, python_version)
    named = [task] if isinstance(task, str | Path) else task
    tasks = {str(name): named[name] if isinstance(named, Mapping) else {} for name in named}  # type: ignore[index]
    if not tasks:
        raise InputError("No task was named.", "Pass --task, once for each.")
    if path.exists():
        raise InputError(f"{path} exists.", "Give the bundle a new name.")
    by_task, setup = options_by_task(tasks, options), take(Setup, dict(options))
    if any(own.get("python") for own in by_task.values()):
        raise InputError("--python names an interpreter on this machine.", "Leave it out; see --python-version.")
    if machine_wide := {"backend", "base_image", "torch_backend"} & {name for own in tasks.values() for name in own}:
        raise InputError(f"A bundle has one {min(machine_wide)}.", "Give it for all tasks.")
    with disk_errors("written"), closing(Store()) as store, atomic(path) as partial:
        partial.touch()  # A folder that cannot be written to shows before any download.
        backend = setup.backend or _default_backend(store, setup, target)
        packer = _Packer(store, replace(setup, backend=backend), target, Needs(store, by_task, backend))
        packer.gather(backend)
        digest, index = packer.pack(partial, backend)
    return described(path, digest, index)


def _target(platform: Platform, python_version: str | None) -> Target:
    try:
        return Target(platform=platform, python=python_version or this_python())
    except ValidationError as error:
        raise InputError(f"Wrong target. {invalid(error)}.", "Give a Python version like 3.12, from 3.11.") from None


def _default_backend(store: Store, setup: Setup, target: Target) -> BackendName:
    return "local" if target.platform.startswith("macos") or choose_backend(store, setup).name == "local" else "docker"


class _Packer:
    def __init__(self, store: Store, setup: Setup, target: Target, needs: Needs) -> None:
        from runner.bundle.engine import Shipment
        from runner.bundle.wheels import Wheelhouse

        self._store, self._setup, self._target, self._needs = store, setup, target, needs
        self._wheelhouse = Wheelhouse(store, setup, target)
        self._shipment = None if setup.backend == "local" else Shipment(store, setup, target)
        self._environment_wheels: dict[Environment, list[Path]] = {}
        urls = [s.url or s.git or "" for job in needs.jobs for s in job.session.assets.known.values()]
        self._credentials = Credentials([*urls, *(needed for e in needs.environments for needed in e.requirements)])

    def gather(self, backend: BackendName) -> None:
        environments = self._needs.environments
        if backend == "local" and (images := [e.image for e in environments if e.image]):
            raise InputError(f"A stage runs in the image {images[0]}.", "Use --backend docker or apptainer.")
        missing = self._needs.fetch()
        unbuilt = [e for e in environments if e.is_unlocked or (self._shipment and not self._shipment.is_built(e))]
        if unbuilt and self._setup.offline:
            missing.append(not_built(unbuilt, "local" if backend == "local" else "docker"))
        if missing:
            raise all_at_once(missing)
        self._commands = self._needs.commands(self._setup)
        self._files = self._needs.files.by_name()
        if len(self._files) > MAX_MEMBERS:
            raise too_many_files()
        say(f"Gathering the packages for {self._target}")
        dependencies = self._wheelhouse.resolve(own_wheel.requirements(), own_wheel.versions_in_use())
        self._runner_wheels = [own_wheel.write_wheel(self._store.scratch()), *self._wheelhouse.wheels(dependencies)]
        for environment in environments:
            if self._shipment:
                self._shipment.add(environment)
            else:
                wheels = [wheel for layer in environment.layers for wheel in self._wheelhouse.wheels(layer)]
                self._environment_wheels[environment] = wheels

    def pack(self, path: Path, backend: BackendName) -> tuple[str, Index]:
        needs, image_sizes = self._needs, self._shipment.sizes if self._shipment else {}
        wheels = {w.name: w for group in (self._runner_wheels, *self._environment_wheels.values()) for w in group}
        plain = [*map(Path, self._files.values()), *needs.blobs.values(), *wheels.values()]
        # Images overlap, so this errs low.
        expected = sum(file.stat().st_size for file in plain) + max(image_sizes.values(), default=0)
        require_space(path, expected, "the bundle")
        with path.open("wb") as file, Meter("B") as meter:
            self._writer = writer = Writer(file, meter, expected)
            files = {name: self._add_users_file(Path(real)) for name, real in self._files.items()}
            for digest, blob in needs.blobs.items():
                if self._add_file(blob) != digest:
                    raise IntegrityError(f"{blob} changed after it was verified.", "Run `runner assets verify`.")
            wheel_digests = {name: self._add_file(wheel) for name, wheel in wheels.items()}
            meter.close()  # The wait for the engine would spoil the rate.
            images = self._shipment.save(self._add_image_part) if self._shipment else []
            file.flush()
            layers = {layer for image in images for layer in image.layers}
            packages = [item for layer in layers for item in licences.in_layer(path, writer.extents[layer].offset)]
            packages += map(licences.in_wheel, wheels.values())
            sizes = {image.name: sum(writer.extents[layer].size for layer in image.layers) for image in images}
            index = Index(
                runner=metadata.version("runner"),
                runner_digest=own_wheel.package_digest(),
                target=self._target,
                backend=backend,
                commands=self._commands,
                contents=[
                    *needs.items.values(),
                    *needs.files.items(),
                    *(Item(kind="image", name=n, bytes=size, licence=IMAGE_LICENCE) for n, size in sizes.items()),
                    *sorted({item.name: item for item in packages}.values(), key=lambda item: item.name.lower()),
                ],
                members=writer.members,
                assets=list(needs.blobs),
                pins=needs.pins,
                files=files,
                folders=needs.files.folders(),
                requirements={lock.name: lock.read_text() for e in needs.environments if (lock := e.requirements_lock)},
                images=images,
                environments=[
                    WheelSet(name=environment.name, layers=environment.layers, wheels=[w.name for w in group])
                    for environment, group in self._environment_wheels.items()
                ],
                wheels=wheel_digests,
                runner_wheels=[wheel.name for wheel in self._runner_wheels],
            )
            self._credentials.refuse_in(text := index.model_dump_json().encode(), "An option or a requirement")
            bootstrap = own_wheel.zipped({"__main__.py": Path(__file__).with_name("bootstrap.py").read_bytes()})
            digest = writer.finish(text, bootstrap)
            os.fsync(file.fileno())
        return digest, index

    def _add_file(self, path: Path) -> str:
        with path.open("rb") as content:
            return self._writer.add(content, path.stat().st_size)

    def _add_users_file(self, path: Path) -> str:
        with path.open("rb") as content:
            return self._add_searched(content, path.stat().st_size, str(path))

    def _add_image_part(self, content: IO[bytes], size: int) -> str:
        return self._add_searched(content, size, "An image")

    def _add_searched(self, content: IO[bytes], size: int, what: str) -> str:
        if size <= MAX_SEARCHED_BYTES:
            self._credentials.refuse_in(whole := content.read(), what)
            content = io.BytesIO(whole)
        return self._writer.add(content, size)

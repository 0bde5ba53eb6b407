"""Stages under Apptainer, for clusters: the same images as for Docker, converted or installed from a bundle."""

import csv
import io
import os
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO

from runner.backends.apptainer_sandboxes import Sandboxes
from runner.backends.base import OUTPUT, WORKER_ARGUMENTS, WORKING_FOLDER, Backend, Launch, Process, stage_variables
from runner.backends.environments import Environment, image_name
from runner.backends.image_archives import SavedImage, save_images
from runner.backends.process import Child
from runner.contract.errors import ResourceError
from runner.digests import digest_file
from runner.options import Building
from runner.progress import Meter, say
from runner.store import Store, require_space

if TYPE_CHECKING:
    from runner.backends.docker import DockerBackend

# For Apptainer itself. APPTAINER_BIND and its like, which sites set, would show the stage more than it declared.
FOR_APPTAINER = ("PATH", "LD_LIBRARY_PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
ISOLATION = (
    *("--containall", "--no-eval", "--no-home", "--no-mount=bind-paths,cwd,hostfs,tmp"),
    *("--net", "--network=none", "--no-privs"),
)


def find_apptainer() -> str:
    if not (program := shutil.which("apptainer")):
        raise ResourceError(
            "There is no `apptainer` on the PATH.",
            "Install Apptainer or load it (`module load apptainer`); or pass --backend local.",
        )
    return program


class ApptainerBackend(Backend):
    name = "apptainer"

    def __init__(self, store: Store, options: Building) -> None:
        self._store, self._options, self._sandboxes = store, options, Sandboxes(store)
        self._program = find_apptainer()

    def identity(self, environment: Environment) -> str:
        image = self._image(environment) if environment.image else None
        return image.identity if image else image_name(environment, self._options.base_image)

    def is_built(self, environment: Environment) -> bool:
        if (image := self._image(environment)) is None:
            return False
        # Someone else's tag may have moved since it was converted.
        if environment.image and self._engine and self._engine.is_built(environment):
            return self._engine.identity(environment) == image.identity
        return True

    def build(self, environment: Environment) -> None:
        name = image_name(environment, self._options.base_image)
        with self._store.exclusive("apptainer-build"):
            if self.is_built(environment):
                return
            if self._engine is None:
                raise ResourceError(
                    f"The image {name} is not converted for Apptainer, and no container engine answers to build it.",
                    "Where one does, run `runner bundle create FILE --backend apptainer` with this run's options. "
                    "Then run `runner bundle install FILE` here.",
                )
            if not self._engine.is_built(environment):
                self._engine.build(environment)
            self._convert(self._engine, name, self._engine.identity(environment))

    def prune(self, keep: list[Environment]) -> list[str]:
        return self._sandboxes.prune(image_name(environment, self._options.base_image) for environment in keep)

    def start(self, launch: Launch, request: str, log: BinaryIO) -> Process:
        if self._image(launch.environment) is None:
            raise ResourceError(
                f"The {launch.environment.name} image is not in {self._store.root} on this machine.",
                "Put RUNNER_HOME on a file system that every node sees.",
            )
        child = Child()
        (child.scratch / "tmp").mkdir()
        command, variables = self.invocation(launch, request, child.scratch / "tmp")
        child.start(command, child.scratch, variables | {"APPTAINER_CONFIGDIR": str(child.scratch)}, log)
        return child

    def invocation(self, launch: Launch, request: str, scratch: Path) -> tuple[list[str], dict[str, str]]:
        """Apptainer's command line and variables."""
        image = self._image(launch.environment)
        assert image
        inside = self._sandboxes.variables(image)
        inside |= stage_variables(launch, WORKING_FOLDER, "/tmp") | {"CUDA_VISIBLE_DEVICES": launch.hardware.uuid or ""}
        command = [self._program, "--quiet", "--nocolor", "exec", *ISOLATION, f"--home={inside.pop('HOME')}"]
        if os.getuid() == 0:
            command.append("--userns")  # Root then needs no privileges, which it often lacks in a CI container.
        if launch.hardware.uuid:
            command.append("--nv")
            # Where --nv puts the driver. Apptainer adds it only to a variable that is set.
            inside.setdefault("LD_LIBRARY_PATH", "/.singularity.d/libs")
        if launch.memory:
            command.append(f"--memory={launch.memory}")
        # Apptainer's own /tmp holds 64 MB, too little for compiling.
        command += [_mount(scratch, "/tmp"), _mount(launch.output, f"{WORKING_FOLDER}/{OUTPUT}")]
        command += [_mount(path, f"{WORKING_FOLDER}/{name}", "ro") for name, path in launch.mounts.items()]
        command += [f"--pwd={WORKING_FOLDER}", str(self._sandboxes.root(image))]
        command += [*(launch.environment.command or ["python3", *WORKER_ARGUMENTS]), request]
        variables = {name: os.environ[name] for name in FOR_APPTAINER if name in os.environ}
        return command, variables | {f"APPTAINERENV_{name}": value for name, value in inside.items()}

    def _image(self, environment: Environment) -> SavedImage | None:
        return self._sandboxes.find(image_name(environment, self._options.base_image))

    @cached_property
    def _engine(self) -> "DockerBackend | None":
        from runner.backends.docker import DockerBackend

        try:
            return DockerBackend(self._store, self._options)
        except ResourceError:
            return None

    def _convert(self, engine: "DockerBackend", name: str, identity: str) -> None:
        from runner.backends.docker import engine_errors

        say(f"Converting {name} for Apptainer")
        parts = self._store.scratch()
        with engine_errors(), Meter("B") as meter:
            size = engine.client.api.inspect_image(name)["Size"]
            require_space(parts, 2 * size, f"converting {name}")
            [image] = save_images(engine.client.api, {name: identity}, partial(_spool, parts, meter))
        self._sandboxes.unpack(image, lambda digest: (parts / digest).open("rb"))
        self._sandboxes.name(image)
        shutil.rmtree(parts)


def _spool(folder: Path, meter: Meter, content: IO[bytes], size: int) -> str:
    with (folder / "part").open("wb") as file:
        while block := content.read(1 << 20):
            file.write(block)
            meter.show(f"Saving a layer of {size:,} bytes", file.tell(), size)
    digest = digest_file(folder / "part")
    (folder / "part").replace(folder / digest)
    return digest


def _mount(source: Path, destination: str, *options: str) -> str:
    """--mount takes a CSV row, so unlike --bind it allows `,` and `:` in a path."""
    fields = ["type=bind", f"source={source.resolve()}", f"destination={destination}", *options]
    csv.writer(row := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"

"""What a bundle's index says. Content is named by its digest. Every later release must read format 1."""

from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from runner.assets.lock import Pin
from runner.backends.environments import Environment, Layer
from runner.backends.image_archives import SavedImage, Sha256
from runner.bundle.target import Target
from runner.catalog.models import Name

BackendName = Literal["docker", "local", "apptainer"]
# In a command, it stands for the folder of the installed files. No argument can hold it otherwise.
FILES_FOLDER = "\0"
UNSTATED = "not stated"


def _plain_path(path: str) -> str:
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError("leaves the store, or is not a plain relative path")
    return path


InnerPath = Annotated[str, AfterValidator(_plain_path)]
WheelName = Annotated[str, Field(pattern=r"^\w[\w.]*(-[\w.+!]+){4,5}\.whl$")]


class Item(BaseModel):
    """A line of the table of contents."""

    kind: Literal["asset", "files", "image", "package"]
    name: str
    bytes: int | None = None
    licence: str


class WheelSet(BaseModel):
    """A local environment: the layers that identify it, and the wheels that their locks come to on the target."""

    name: Name
    layers: tuple[Layer, ...]
    wheels: list[WheelName]

    @property
    def environment(self) -> Environment:
        return Environment(self.name, self.layers)


class Index(BaseModel):
    runner: str
    runner_digest: Sha256
    target: Target
    backend: BackendName
    # The arguments of `runner run`, without those that depend on where and how the bundle is installed.
    commands: list[list[str]] = []
    contents: list[Item] = []
    # The digests of data/0, data/1, ...
    members: list[Sha256] = []
    assets: list[Sha256] = []
    pins: dict[str, Pin] = {}
    files: dict[InnerPath, Sha256] = {}
    folders: list[InnerPath] = []
    requirements: dict[Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.lock$")], str] = {}
    images: list[SavedImage] = []
    environments: list[WheelSet] = []
    wheels: dict[WheelName, Sha256] = {}
    runner_wheels: list[WheelName] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        parts = (part for image in self.images for part in (image.config, *image.layers))
        if not set(self.members).issuperset([*self.assets, *self.files.values(), *self.wheels.values(), *parts]):
            raise ValueError("names content that the bundle does not hold")
        if not self.wheels.keys() >= {*self.runner_wheels, *(w for e in self.environments for w in e.wheels)}:
            raise ValueError("names a wheel that the bundle does not hold")
        folders = {*self.folders, *(path.rpartition("/")[0] for path in self.files)}
        if any(str(p) in self.files for folder in folders for p in (folder, *PurePosixPath(folder).parents)):
            raise ValueError("has a file and a folder of one name")
        return self

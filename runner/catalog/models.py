"""What a manifest may say."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from runner.contract.stages import Extraction
from runner.text import without_credentials


def _stays_inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or not name:
        raise ValueError("must be a relative path without '..'")
    return name


Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")]
FileName = Annotated[str, AfterValidator(_stays_inside)]
Scalar = bool | int | float | str


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class FilePin(Entry):
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    size: int


class AssetSource(Entry):
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    url: Annotated[str, Field(pattern=r"^https?://.+/[^/]+$")] | None = None
    git: Annotated[str, Field(pattern=r"^[^-]")] | None = None
    path: Path | None = None
    dataset: bool = False
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]*$")] | None = None
    licence: str = "not stated"
    # Pinned files. Without them, the first fetch takes `include`, or one set of a model's weights.
    files: dict[FileName, FilePin] = {}
    include: list[FileName] = []
    # The start of the digest, where the publisher puts it in the file's name.
    sha256_prefix: str = ""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.hub, self.url, self.git, self.path)) != 1:
            raise ValueError("needs exactly one of hub, url, git and path")
        if (self.git or (self.hub and self.files)) and not self.revision:
            raise ValueError("needs a revision")
        return self

    @property
    def origin(self) -> str:
        """Names the source in messages and in the lock file."""
        place = f"datasets/{self.hub}" if self.dataset else self.hub or self.url or self.git or str(self.path)
        place = without_credentials(place) if self.url or self.git else place
        return place + (f"@{self.revision}" if self.revision else "") + "".join(f":{p}" for p in self.include)


class ExtractorEntry(Extraction):
    # Weights and working memory together.
    gpu_gigabytes: float = 0
    # Statistics files hold these features, and --fid-protocol sets their preprocessing.
    has_fid_protocol: bool = False


class MetricEntry(Entry):
    summary: str
    entry: str = "tasks.metrics.mean"
    extractors: list[str]
    options: dict[str, Any] = {}
    direction: Literal["lower", "higher"]
    # What it needs of the reference set: its mean and covariance, or each image's features.
    reference: Literal["moments", "features"] | None = None
    pooled: bool = True
    minimum: int = 1
    customary: int = 0
    # The metric to suggest where this one does not fit on the GPU.
    smaller: str | None = None


class Published(Entry):
    label: str
    values: dict[str, float]
    when: dict[str, Scalar]
    differences: list[str] = []


class PromptSet(Entry):
    summary: str
    # One of: a file beside the manifests, an asset that is a prompt file, or shards of captioned images.
    file: str | None = None
    asset: str | None = None
    shards: list[str] = []
    reference: str | None = None
    # Size of the whole set, and the scoring that its published figures use.
    count: int | None = None
    image_format: Literal["png", "jpg"] = "png"
    fit_reference: bool = False
    reference_jpeg_quality: int | None = None


class Catalog(Entry):
    assets: dict[Name, AssetSource]
    extractors: dict[Name, ExtractorEntry]
    metrics: dict[Name, MetricEntry]
    prompt_sets: dict[Name, PromptSet]


class Option(Entry):
    help: str
    # An `asset` is a Hub id or a path, which reaches the stage as the asset of that name.
    # A `clock` is a name or a file, which reaches it as `time_grid`.
    type: Literal["int", "float", "str", "bool", "path", "asset", "clock"] = "str"
    default: Scalar | None = None
    least: float | None = None
    most: float | None = None
    multiple_of: int | None = None
    choices: list[str] = []
    # An `asset` without which the task's own generator cannot run.
    required: bool = False


class GenerateStage(Entry):
    environment: Literal["generator", "scorer", "bezier"] = "generator"
    # A built-in module, or another image and its command, which then replace our worker.
    generator: str = ""
    image: str | None = None
    command: list[str] | None = None
    assets: dict[Name, Name] = {}
    # A --model folder must hold one of these.
    model_files: list[str] = []
    # The asset that completes a --model given as a single checkpoint file.
    checkpoint_base: Name | None = None
    cpu_batch: int = Field(4, ge=1)
    gpu_batch: int = Field(16, ge=1)
    # GPU memory for the default model, and for each image of a batch at 512 px.
    gpu_gigabytes: float = 0
    gpu_gigabytes_per_image: float = 0
    # Image-steps at 512 px from which compiling takes less time than it saves.
    compile_from: int | None = None
    # A second set from the same noise, as the reference: option name -> the option that replaces it.
    reference_from: dict[str, str] = {}

    @model_validator(mode="after")
    def _has_something_to_run(self) -> Self:
        if not (self.generator or (self.image and self.command)):
            raise ValueError("needs `generator`, or `image` and `command`")
        return self


class OwnMetric(Entry):
    summary: str
    direction: Literal["lower", "higher"]


class Task(Entry):
    name: str
    folder: Path
    summary: str
    prompts: str | None = None
    # In place of prompts: a dataset layout that gives prompts, metadata and reference images together.
    dataset: Literal["fmow"] | None = None
    # Other defaults for the options that all tasks have, and other spellings of flags.
    defaults: dict[str, Scalar] = {}
    aliases: dict[str, str] = {}
    samples: int | None = Field(None, ge=1)
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], Option] = {}
    assets: dict[Name, AssetSource] = {}
    generate: GenerateStage
    # Reported name -> definition. By default, those that need a reference run only where there is one.
    metrics: dict[Name, str] = {}
    # In place of `metrics`: what the one stage of a task without images measures itself.
    measures: dict[Name, OwnMetric] = {}
    # The asset that is the reference where --reference is not given.
    reference: Name | None = None
    # Keep only the reference images that belong to the prompts taken.
    match_reference: bool = False
    reference_jpeg_quality: int | None = None
    published: list[Published] = []

    @model_validator(mode="after")
    def _reports_something(self) -> Self:
        if bool(self.metrics) == bool(self.measures):
            raise ValueError("needs either `metrics` or `measures`")
        return self

"""The `settings` and `outputs` of the built-in image stages: prepare, generate and score."""

from typing import Any, Literal

from pydantic import Field

from runner.contract.errors import IntegrityError, some_of
from runner.contract.messages import Device, Message, Shard

Precision = Literal["auto", "exact"]
Side = Literal["generated", "reference"]

IMAGES_NAME = "images"
BATCHES_NAME = "batches"
PREPARED_NAME = "prepared"
PLAIN = "plain"
STATISTICS_NAME = "statistics.npz"


class GenerateSettings(Message):
    generator: str = Field(description="The module whose `load(stage, settings)` returns the generator.")
    options: dict[str, Any] = {}
    batch_size: int
    precision: Precision = "auto"
    compile: bool = False
    max_blank: float = 0.01
    max_nonfinite: int = 0
    total: int | None = Field(None, description="Samples of the whole run, where this request has a share of them.")


class Dropped(Message):
    id: str
    reason: str


class GenerateOutputs(Message):
    resolved: dict[str, Any] = Field({}, description="Settings that the model decided; part of the protocol.")
    dropped: list[Dropped] = []
    marks: dict[str, list[str]] = Field({}, description="Ids by what was noticed: blank, truncated, flagged.")

    def add(self, part: "GenerateOutputs") -> None:
        self.resolved = part.resolved
        self.dropped += part.dropped
        for mark, ids in part.marks.items():
            self.marks.setdefault(mark, []).extend(ids)

    def guard(self, settings: GenerateSettings, total: int) -> None:
        if len(self.dropped) > settings.max_nonfinite:
            raise IntegrityError(
                f"The model gave NaN or infinity for {some_of([f'{d.id} ({d.reason})' for d in self.dropped])}.",
                "Try another --dtype in a new folder. Or resume with --max-nonfinite N, which lists up to N such "
                "samples and goes on; finished batches are kept.",
            )
        if len(blank := self.marks.get("blank", [])) > settings.max_blank * total:
            raise IntegrityError(
                f"{len(blank)} of {total} images are a single colour: {some_of(blank)}.",
                "The model or its precision is probably broken. If that is expected, resume with a higher --max-blank.",
            )


class Decoding(Message):
    """How one set's bytes become 8-bit RGB."""

    rule: Literal["viewer", "pillow"] = "viewer"
    stretch: Literal["percentile"] | tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    jpeg_quality: int | None = Field(None, description="Encode as JPEG and decode again.")
    fit: int | None = Field(None, description="Resize the short side (bilinear) and crop the centre square.")


class PrepareSettings(Message):
    """Without `square`: the general rule for rasters. With it: FlowSat's, cropped and resized to that side."""

    square: int | None = None
    decoding: Decoding = Field(default_factory=Decoding)
    listed_after: float = Field(0, description="A time before the host took the digests.")
    workers: int | None = None


class PrepareOutputs(Message):
    """Each readable file also leaves `prepared/DIGEST.TREATMENT.ppm`, which is empty for a plain picture."""

    errors: dict[str, str] = Field({}, description="Why a file could not be read, by its digest.")


class Extraction(Message):
    """A network or formula that gives one row for each image, prompt or pair."""

    entry: str
    reads: Literal["image", "prompt", "image+prompt", "pair"]
    assets: dict[str, str] = Field({}, description="Asset names, by the role they have in the module.")
    options: dict[str, Any] = {}


class Measure(Message):
    """Arithmetic from the extractors' rows to one number."""

    entry: str
    extractors: list[str]
    options: dict[str, Any] = {}
    compares_sets: bool = False
    pooled: bool = Field(True, description="False: measure each seed of the prompts apart, and average.")
    minimum: int = 1


class ScoreSettings(Message):
    extractors: dict[str, Extraction]
    metrics: dict[str, Measure]
    decoding: dict[Side, Decoding]
    statistics: dict[Side, str] = Field({}, description="Files that stand in for a side's images.")
    save_statistics: dict[str, Any] | None = Field(None, description="Header of a statistics file to write.")
    curve_at: list[int] = []
    curve_in_order: bool = Field(False, description="A point takes the first pairs, and not a random part.")
    precision: Precision = "auto"
    batch_size: int | None = None
    workers: int | None = None
    max_dropped: float = 0.01
    max_blank: float = 0.01
    shard: Shard | None = Field(None, description="For tasks.extract, which only fills the cache.")
    rehearsal: bool = Field(False, description="Only load every model and read the reference.")
    generated_size: int | None = Field(None, description="In a rehearsal, the size that pairs must have.")


def extraction_piece(batch_size: int | None, device: Device) -> int:
    """How many samples make one piece. No batch crosses a piece's end, so shards and resumes have the same batches."""
    return batch_size or (16 if device == "cpu" else 256)


class Measured(Message):
    value: float
    per_sample: list[float | None] | None = Field(None, description="A score or influence for each sample.")
    is_influence: bool = False
    extra_variance: float = Field(0, description="Noise of the estimator that the samples do not show.")
    details: dict[str, int | float | None] = {}
    resolved: dict[str, int] = Field({}, description="Settings that the sample count decided.")


class SideReport(Message):
    count: int | None = None
    dropped: list[Dropped] = []
    blank: list[str] = []
    converted: dict[str, int] = {}


class ScoreOutputs(Message):
    metrics: dict[str, Measured] = {}
    curve: dict[int, dict[str, float]] = {}
    categories: dict[str, dict[str, float]] = {}
    sides: dict[Side, SideReport] = {}
    truncated: dict[str, int] = Field({}, description="Prompts that each extractor had to cut.")
    precision: dict[str, str] = {}

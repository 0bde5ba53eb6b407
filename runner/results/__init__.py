"""The result format: what metrics.json holds."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from runner.catalog import is_metric_file
from runner.contract.errors import InputError
from runner.options import invalid
from runner.results.statement import statement_of
from runner.sets.runs import METRICS_NAME


class Estimate(BaseModel):
    value: float
    ci95: tuple[float, float] | None = None


class Metric(Estimate):
    definition: str = Field(description="Its name in `runner metrics`, or the name of your file.")
    summary: str
    direction: Literal["lower", "higher"]
    count: int | None = Field(description="Samples behind the value; null for foreign statistics.")
    comparable: bool = Field(description="False below the count that published values use.")
    extra_variance: float = Field(0, description="Noise of the estimator that the per-sample values do not show.")
    details: dict[str, float | None] = {}

    @property
    def is_users_own(self) -> bool:
        return is_metric_file(self.definition)


class DroppedSample(BaseModel):
    id: str
    reason: str
    set: Literal["generated", "reference"] = "generated"


class Counts(BaseModel):
    requested: int | None
    scored: int | None
    reference: int | None = None
    dropped: list[DroppedSample] = []
    blank: list[str] = []
    flagged: list[str] | None = Field(None, description="Blanked by a safety checker; null where none ran.")
    skipped_files: int = 0
    truncated_prompts: dict[str, int] = Field({}, description="By metric, and for the generator.")
    converted: dict[str, int] = {}


class CurvePoint(BaseModel):
    count: int
    metrics: dict[str, float]


class PublishedRow(BaseModel):
    label: str
    values: dict[str, float] | None = Field(description="Null where a setting differs from the published one.")
    differs: list[str] = []
    notes: list[str] = []


class Evaluation(BaseModel):
    format: Literal[1] = 1
    task: str
    protocol: dict[str, Any]
    protocol_hash: str
    subject: dict[str, Any]
    provenance: dict[str, Any]
    counts: Counts
    metrics: dict[str, Metric]
    categories: dict[str, dict[str, Estimate]] = {}
    curve: list[CurvePoint] = []
    published: list[PublishedRow] = []
    warnings: list[str] = []
    extra: dict[str, Any] = Field({}, description="What only one task reports.")
    # Where it was read from or written to.
    folder: Path | None = Field(None, exclude=True)

    def statement(self, *metrics: str) -> str:
        """A sentence to quote: these metrics, or all, with the protocol that they were measured under."""
        return statement_of(self, metrics)


def read_evaluation(folder: Path) -> Evaluation:
    path = folder / METRICS_NAME
    try:
        return Evaluation.model_validate_json(path.read_bytes()).model_copy(update={"folder": folder})
    except OSError:
        raise InputError(f"{folder} is not a finished run: it has no {METRICS_NAME}.", "Check the path.") from None
    except ValidationError as error:
        raise InputError(
            f"{path} is not a result that this runner can read. {invalid(error)[:300]}.",
            "If a newer runner wrote it, upgrade.",
        ) from None

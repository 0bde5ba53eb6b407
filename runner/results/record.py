"""A finished run with its numbers for each sample, read from its folder or from a baseline file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Required

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.options import invalid
from runner.results import Evaluation, read_evaluation
from runner.sets.runs import INFLUENCE, METRICS_NAME, PLAN_NAME, ROWS_NAME
from runner.text import one_line

# Folders are read at a baseline's precision, so that both give the same comparison.
STORED_AS = "<f4"

Column = NDArray[np.float32]


class Baseline(BaseModel):
    """All that a comparison needs of a run, without its images and prompts."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    baseline_format: Literal[1]
    evaluation: Evaluation
    columns: dict[str, bytes] = Field(description="Little-endian float32 for each sample; NaN where it has none.")
    ids: list[str]
    clusters: list[str] | None = Field(description="Null where each sample stands alone.")


class Protocol(BaseModel):
    """The shape of the parts that a comparison reads; likewise below."""

    samples: dict[str, Any] = {}
    sampler: dict[str, Any] = {}
    reference: dict[str, Any] | None = None


class Stage(BaseModel):
    seconds: float = Field(strict=True, allow_inf_nan=False)
    reference_seconds: float = Field(0, strict=True, allow_inf_nan=False)


class Provenance(BaseModel):
    stages: dict[str, Stage] = {}


@dataclass(frozen=True)
class Record:
    path: Path
    evaluation: Evaluation
    ids: list[str]
    clusters: list[str]
    columns: dict[str, Column]
    # Empty for a baseline.
    rows: list[dict[str, Any]] = field(default_factory=list)
    label: str = ""

    def column(self, metric: str) -> Column | None:
        return self.columns.get(metric, self.columns.get(metric + INFLUENCE))

    @property
    def has_own_reference(self) -> bool:
        return "generated_with" in (self.evaluation.protocol.get("reference") or {})

    def as_baseline(self) -> Baseline:
        return Baseline(
            baseline_format=1,
            evaluation=self.evaluation,
            columns={name: column.tobytes() for name, column in self.columns.items()},
            ids=self.ids,
            clusters=None if self.clusters == self.ids else self.clusters,
        )


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields by dotted name."""
    fields: dict[str, Any] = {}
    for key, value in table.items():
        fields |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return fields


def read_records(paths: Sequence[str | Path]) -> list[Record]:
    """Each is labelled by its name, or by its path where names repeat."""
    records = [read_record(path) for path in paths]
    names, places = Counter(record.label for record in records), Counter(record.path for record in records)
    return [
        replace(record, label=one_line(record.path) + f" ({position})" * (places[record.path] > 1))
        if names[record.label] > 1
        else record
        for position, record in enumerate(records, 1)
    ]


def read_record(place: str | Path) -> Record:
    path = Path(place).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.", "Give a run folder or a baseline file.")
    if path.name == METRICS_NAME and (path.parent / ROWS_NAME).exists():
        path = path.parent
    record = _from_folder(path) if path.is_dir() else _from_baseline(path)
    if problem := _inconsistency(record):
        raise InputError(f"{path} is damaged: {problem}.", "Restore it, or make it again.")
    return replace(record, label=one_line(path.resolve().name))


def _from_folder(folder: Path) -> Record:
    if not (folder / METRICS_NAME).exists():
        if (folder / PLAN_NAME).exists():
            raise InputError(f"The run in {folder} has not finished.", "Run its command again to resume it.")
        raise InputError(
            f"{folder} is not a run folder: it has no {METRICS_NAME}.",
            "Give the output of `runner run`, or of `runner score --output`.",
        )
    evaluation = read_evaluation(folder)
    names = [name for metric in evaluation.metrics for name in (metric, metric + INFLUENCE)]
    rows = _checked_rows(folder / ROWS_NAME, names)
    columns = {name: np.array([row.get(name) for row in rows], STORED_AS) for name in names if rows and name in rows[0]}
    clusters = [Sample(row["id"], metadata=row.get("metadata"), group=row.get("group")).cluster for row in rows]
    return Record(folder, evaluation, [row["id"] for row in rows], clusters, columns, rows)


def _checked_rows(path: Path, columns: list[str]) -> list[dict[str, Any]]:
    """Parsed and checked in one call: line by line, this would be most of a large comparison's time."""
    kinds: dict[str, Any] = dict.fromkeys(columns, float | None) | dict.fromkeys(
        ("prompt", "group", "image"), str | None
    )
    kinds |= {"id": Required[str], "metadata": dict[str, Any] | None}
    listing: Any = list[TypedDict("Row", kinds, total=False)]  # type: ignore[misc, operator]
    try:
        lines = filter(bytes.strip, path.read_bytes().split(b"\n"))
        rows: list[dict[str, Any]] = TypeAdapter(listing).validate_json(b"[%b]" % b",\n".join(lines))
    except (OSError, ValidationError) as error:
        problem = invalid(error) if isinstance(error, ValidationError) else str(error.strerror)
        raise InputError(f"{path} cannot be read: {problem.lstrip(': ')[:200]}.", "Restore it, or run again.") from None
    return rows


def _from_baseline(path: Path) -> Record:
    try:
        stored = Baseline.model_validate_json(path.read_bytes())
        columns = {name: np.frombuffer(packed, STORED_AS) for name, packed in stored.columns.items()}
    except ValueError as error:
        problem = invalid(error) if isinstance(error, ValidationError) else str(error)
        raise InputError(
            f"{path} is not a baseline that this runner can read. {one_line(problem).lstrip(': ')[:300]}.",
            "Save one with `runner baseline RUN FILE`. If a newer runner wrote it, upgrade.",
        ) from None
    return Record(path, stored.evaluation, stored.ids, stored.clusters or stored.ids, columns)


def _inconsistency(record: Record) -> str | None:
    """An interval from some of the samples, or from NaN, could pass a gate that should fail."""
    try:
        Protocol.model_validate(record.evaluation.protocol)
        Provenance.model_validate(record.evaluation.provenance)
    except ValidationError as error:
        return invalid(error)[:200]
    count, scored = len(record.ids), record.evaluation.counts.scored or 0
    if {len(record.clusters), *map(len, record.columns.values())} != {count}:
        return "its lists differ in length"
    if len(set(record.ids)) < count:
        return "an id is listed twice"
    for name, metric in record.evaluation.metrics.items():
        numbers = [metric.value, metric.extra_variance, *(metric.ci95 or ()), metric.details.get("extrapolated") or 0]
        column = record.column(name)
        if not all(map(math.isfinite, numbers)) or (column is not None and np.isinf(column).any()):
            return f"{name} is not a finite number"
        known = 0 if column is None else int(np.isfinite(column).sum())
        if metric.ci95 and (count < scored or known < (metric.count or 0)):
            return f"it lists {name} for {known:,} samples, and {scored:,} were scored"
    return None

"""Measurement rows: reading them, and the rules that each must keep. Unknown fields are carried along."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from runner.catalog import look_up
from runner.clocks import Named, clock_from_mass
from runner.clocks.reference import NAMES, UNIFORM
from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import Outcome, naming
from runner.digests import digest_json
from runner.genode.files import SEE_DOCS, Fields, Text, checked, parse_json
from runner.genode.objectives import MAY_BE_NEGATIVE, OBJECTIVES, objective_of
from runner.sets.text import read_text

TOLERANCE = 1e-12
MAX_MEMBERS = 100_000
FORBIDDEN = ("reward_metrics", "reward_estimator")
CLOCK_FIELDS = ("density_mass", "time_grid")


class Row(dict[str, Any]):
    """A row's fields, and what to call it in a message."""

    def __init__(self, fields: Mapping[str, Any], label: str) -> None:
        super().__init__(fields)
        self.label = label

    def measured(self, outcome: Outcome) -> "Row":
        return Row(self | outcome.fields | {"metrics": outcome.metrics}, self.label)

    @property
    def is_anchor(self) -> bool:
        return self.get("schedule_key") == UNIFORM

    @property
    def clocks(self) -> list[dict[str, Any]]:
        """One for each member, or one for them all."""
        return list(self.get("sample_clocks") or [self])

    @property
    def grids(self) -> list[list[float]]:
        repeats = 1 if "sample_clocks" in self else int(self["ensemble_size"])
        return [clock["time_grid"] for clock in self.clocks] * repeats


class Unmeasured(Fields):
    task: str
    solver: str
    backbone: Text
    context_id: Text
    reference_id: Text
    measurement_protocol: Text
    schedule_key: Text
    nfe: int = Field(ge=1)
    ensemble_size: int = Field(ge=1, le=MAX_MEMBERS)
    seed: int
    split: Literal["train", "calibration", "validation", "test"]
    clock_replicate: int = 0
    sample_seeds: list[int] | None = None
    sample_clocks: list[dict[str, Any]] | None = None
    image_objective: dict[str, Any] | None = None
    sample_block: dict[str, Any] | None = None


def read_rows(path: Path) -> list[Row]:
    """JSON Lines; or, in a .json file, a list or an object with `rows`. They are not checked yet."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        found = list(enumerate(_listed(parse_json(text, path), path), 1))
    else:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        found = [(number, parse_json(line, f"{path}, row {number}")) for number, line in lines]
    rows = []
    for number, fields in found:
        if not isinstance(fields, dict):
            raise InputError(f"{path}, row {number} is not a JSON object.", SEE_DOCS)
        rows.append(Row(fields, f"{path}, row {number}"))
    if not rows:
        raise InputError(f"{path} has no rows.", "Give the rows of a collection.")
    return rows


def _listed(content: Any, path: Path) -> list[Any]:
    rows = content.get("rows") if isinstance(content, dict) else content
    if not isinstance(rows, list):
        raise InputError(f"{path} is neither a list of rows nor an object with `rows`.", SEE_DOCS)
    manifest = content.get("collection_manifest") if isinstance(content, dict) else None
    if isinstance(manifest, dict) and manifest.get("measurements_sha256") != finite_digest(rows):
        raise IntegrityError(f"{path}: its rows do not match measurements_sha256.", "Restore it, or collect again.")
    return rows


def finite_digest(value: object) -> str | None:
    try:
        return digest_json(value)
    except (ValueError, TypeError):
        return None


def check_row(row: Row, *, measured: bool = True) -> None:
    checked(Unmeasured, row, row.label)
    with naming(row.label):
        look_up("task", row["task"], OBJECTIVES)
        objective = objective_of(row)
        if row["solver"] not in objective.solvers:
            raise InputError(f"solver is {row['solver']!r}.", f"Its task takes: {', '.join(objective.solvers)}.")
        if row["ensemble_size"] < objective.least_members:
            raise InputError(f"ensemble_size is {row['ensemble_size']}.", f"Its task needs {objective.least_members}.")
        if forbidden := [field for field in FORBIDDEN if field in row]:
            raise InputError(f"{forbidden[0]} is not allowed.", "Rows hold raw metrics only.")
        _check_clocks(row)
        for name in objective.weights if measured else ():
            _check_metric(name, row["metrics"].get(name) if isinstance(row.get("metrics"), dict) else None)
        if finite_digest(row) is None:
            field = next(field for field in row if finite_digest(row[field]) is None)
            raise InputError(f"{field} holds NaN, infinity or something that is not JSON.", "Correct or remove it.")


def _check_metric(name: str, value: Any) -> None:
    if type(value) not in (int, float) or not abs(value) < 1e308 or (value < 0 and name not in MAY_BE_NEGATIVE):
        shown = "missing" if value is None else json.dumps(value)
        raise InputError(f"metrics.{name} is {shown}.", "Each metric must be a finite number, and no error negative.")


def _check_clocks(row: Row) -> None:
    if "sample_clocks" in row:
        if row.is_anchor or any(field in row for field in CLOCK_FIELDS):
            raise InputError("sample_clocks stands in an anchor, or beside a single clock.", "Keep one form.")
        if (count := len(row["sample_clocks"] or ())) != row["ensemble_size"]:
            raise InputError(f"sample_clocks has {count} clocks.", "It needs as many as ensemble_size.")
    name, solver, nfe = row["schedule_key"], row["solver"], row["nfe"]
    for clock in row.clocks:
        derived = clock_from_mass(clock.get("density_mass"), solver, nfe)
        if clock.get("time_grid") != derived["time_grid"]:
            raise IntegrityError("time_grid is not the grid of its density_mass.", "Restore it, with all its digits.")
        if name in NAMES and not same_mass(derived["density_mass"], Named(name).mass(solver, nfe)):
            raise IntegrityError(f"density_mass is not that of the clock {name}.", "Correct it, or its schedule_key.")


def same_mass(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=TOLERANCE))

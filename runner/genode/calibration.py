"""From raw metrics to a reward, on scales that are fitted to training rows alone."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.clocks.density import Vector
from runner.contract.errors import InputError, IntegrityError
from runner.genode.cells import Cell, balanced_weights, grouped, paired_cells
from runner.genode.files import Fields, checked, parse_json
from runner.genode.image_rows import ImageRows
from runner.genode.objectives import objective_of
from runner.genode.rows import Row, check_row, read_rows
from runner.sets.text import read_text

FITTING_SPLITS = ("train", "calibration")
FLOOR_SHARE = 1e-6
SMALLEST_SCALE = 1e-12
MORE_EVIDENCE = "Give training rows with several clocks whose metrics differ from their anchors'."


class Calibration(Fields):
    """GenODE's payload, for one task, backbone and solver."""

    task: str
    backbone: str
    solver: str
    metric_keys: list[str]
    floors: list[float]
    component_scales: list[float]
    reward_scale: float
    metric_weights: list[float]
    calibration_contexts: list[str]
    calibration_nfes: list[int]

    def check(self, row: Row) -> None:
        """Refuse to judge a row that it was not made for, or that it was made from."""
        objective, place = objective_of(row), f"{row.label}: the calibration's"
        wanted = {"task": row["task"], "backbone": row["backbone"]}
        wanted |= {"metric_keys": list(objective.weights), "metric_weights": list(objective.weights.values())}
        for field, value in wanted.items():
            if getattr(self, field) != value:
                raise IntegrityError(f"{place} {field} is not {value!r}.", "Calibrate on this backbone's rows.")
        limits = {"floors": 0 if objective.gain == "ratio" else -np.inf, "component_scales": SMALLEST_SCALE}
        for field, limit in limits.items():
            if len(getattr(self, field)) != len(self.metric_keys) or min(getattr(self, field)) <= limit:
                raise IntegrityError(f"{place} {field} are {getattr(self, field)}.", MORE_EVIDENCE)
        if self.reward_scale <= SMALLEST_SCALE:
            raise IntegrityError(f"{place} reward_scale is {self.reward_scale:.3g}.", MORE_EVIDENCE)
        if row["context_id"] in self.calibration_contexts:
            raise IntegrityError(
                f"{row.label}: its context_id was used in calibration.", "Report on held-out contexts."
            )

    def reward(self, cell: Cell) -> float:
        gain = objective_of(cell.row).gain
        if gain == "ratio":
            gains = np.log(cell.anchor + self.floors) - np.log(cell.metrics + self.floors)
        else:
            gains = (cell.metrics - cell.anchor) * (1 if gain == "higher" else -1) / self.component_scales
        return float(gains @ self.metric_weights / self.reward_scale)


def read_evidence(path: Path) -> list[Row]:
    for row in (rows := read_rows(path)):
        check_row(row)
    ImageRows().add_all([row for row in rows if row.get("image_objective")])
    return rows


def calibrate(evidence: list[Row]) -> dict[str, Calibration]:
    """By solver."""
    fitting = [row for row in evidence if row["split"] in FITTING_SPLITS]
    return {solver: _fit(rows) for solver, rows in grouped(fitting, lambda row: str(row["solver"])).items()}


def _fit(rows: list[Row]) -> Calibration:
    first, objective = rows[0], objective_of(rows[0])
    for row in rows:
        if (row["task"], row["backbone"], objective_of(row)) != (first["task"], first["backbone"], objective):
            raise InputError(f"{row.label}: task or backbone differs from {first.label}.", "Calibrate one at a time.")
    cells = paired_cells(rows)
    anchors = np.array([cell.metrics for cell in cells if cell.row.is_anchor])
    if not (others := [cell for cell in cells if not cell.row.is_anchor]):
        raise InputError(
            f"{first.label}: all training rows of its solver have the schedule_key uniform.", MORE_EVIDENCE
        )
    floors, scales = np.zeros(len(objective.weights)), np.ones(len(objective.weights))
    if objective.gain == "ratio":
        floors = np.array([FLOOR_SHARE * np.median(own[own > 0]) if own.any() else 0 for own in anchors.T])
    elif objective.gain == "higher":
        scales = _deviation([cell.metrics - cell.anchor for cell in others], others)
    calibration = Calibration(
        **{field: first[field] for field in ("task", "backbone", "solver")},
        metric_keys=list(objective.weights),
        floors=floors.tolist(),
        component_scales=scales.tolist(),
        reward_scale=1,
        metric_weights=list(objective.weights.values()),
        calibration_contexts=[],
        calibration_nfes=sorted({cell.row["nfe"] for cell in others}),
    )
    calibration.check(first)
    calibration.reward_scale = float(_deviation([calibration.reward(cell) for cell in others], others))
    calibration.check(first)
    calibration.calibration_contexts = sorted({row["context_id"] for row in rows})
    return calibration


def _deviation(values: list[Any], cells: list[Cell]) -> Vector:
    weights, array = balanced_weights(cells), np.array(values)
    deviation: Vector = np.sqrt(weights @ np.square(array - weights @ array))
    return deviation


def read_calibrations(path: Path) -> dict[str, Calibration]:
    """One payload, an object with `reward_calibrations` (as in a report), or rows to fit."""
    content = parse_json(read_text(path), path) if path.suffix.lower() == ".json" else None
    if not isinstance(content, dict) or "rows" in content:
        return calibrate(read_evidence(path))
    listed = content.get("reward_calibrations")
    payloads = [checked(Calibration, one, path) for one in (listed.values() if isinstance(listed, dict) else [content])]
    return {payload.solver: payload for payload in payloads}

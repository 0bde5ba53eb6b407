"""A report's figures: the utility, and a summary with intervals for each solver, NFE and schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runner.genode.calibration import Calibration
from runner.genode.cells import Cell, balanced_weights, grouped
from runner.genode.objectives import IMAGENET_CLASSES, objective_of
from runner.scoring.intervals import interval, spread

NO_UNIT = ""

Calibrations = Mapping[str, Calibration]


def _rewards(cells: list[Cell], calibrations: Calibrations) -> list[float]:
    return [calibrations[cell.row["solver"]].reward(cell) for cell in cells]


def utility(cells: list[Cell], calibrations: Calibrations) -> float:
    candidates = [cell for cell in cells if not cell.row.is_anchor]
    return float(balanced_weights(candidates) @ _rewards(candidates, calibrations))


def summary(cells: list[Cell], calibrations: Calibrations | None) -> list[dict[str, Any]]:
    """Without calibrations there is no reward, only the raw metrics and their paired differences."""
    lines = []
    for (solver, nfe, schedule), own in sorted(grouped(cells, _line_of).items()):
        units, names = _units(own), objective_of(own[0].row).weights
        rewards = None if calibrations is None else _rewards(own, calibrations)
        reward, noise = rewards and _estimate(rewards, units), rewards and spread(rewards, units)
        raw = np.mean([cell.metrics for cell in own], axis=0).tolist()
        changes = np.transpose([cell.metrics - cell.anchor for cell in own]).tolist()
        lines.append(
            {
                "solver": solver,
                "nfe": nfe,
                "schedule": schedule,
                "paired_contexts": len(own),
                "independent_units": len(set(units) - {NO_UNIT}),
                "reward_mean": reward["value"] if reward else None,
                "reward_standard_error": noise.error if noise else None,
                "reward_ci95": reward["ci95"] if reward else None,
                "raw_metrics": dict(zip(names, raw, strict=True)),
                "differences": {name: _estimate(change, units) for name, change in zip(names, changes, strict=True)},
            }
        )
    return lines


def _line_of(cell: Cell) -> tuple[str, int, str]:
    row = cell.row
    return row["solver"], row["nfe"], "uniform" if row.is_anchor else row.get("policy_kind", row["schedule_key"])


def _estimate(values: Sequence[float], units: list[str]) -> dict[str, Any]:
    mean = float(np.mean(values))
    return {"value": mean, "ci95": (bounds := interval(mean, values, units)) and list(bounds)}


def _units(cells: list[Cell]) -> list[str]:
    """What is independent: a context, or on ImageNet a panel of all classes.

    GenODE's default plan holds out 200 classes. Without whole panels there are no units, and so no intervals.
    """
    if cells[0].row["task"] != "imagenet64":
        return [cell.row["context_id"] for cell in cells]
    panels = grouped(cells, lambda cell: cell.row.get("panel_id")).values()
    are_whole = all(len(own) == len({cell.stratum for cell in own}) == IMAGENET_CLASSES for own in panels)
    return [str(cell.row.get("panel_id")) if are_whole else NO_UNIT for cell in cells]

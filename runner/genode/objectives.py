"""What each GenODE task measures, with which solvers, and how its metrics are weighed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from runner.clocks.solvers import FLOW_SOLVERS


@dataclass(frozen=True)
class Objective:
    weights: dict[str, float]
    # A candidate's gain over its anchor: the log ratio of two errors, or how much lower or higher it is.
    gain: Literal["ratio", "lower", "higher"]
    solvers: tuple[str, ...] = ("euler",)
    least_members: int = 1


FORECAST_TASKS = ("solar_energy_10m", "traffic_hourly", "weather_daily")
MOLECULE_TASKS = ("molecule_3d_set1", "molecule_3d_set2", "molecule_3d_set3")
MOTIONS = [f"{span}_{motion}_norm_w1" for span in ("ensemble", "rollout") for motion in ("velocity", "acceleration")]
IMAGE_TASKS = ("cifar10", "imagenet64")
IMAGENET_CLASSES = 1000
TEXT_SCORES = {"preference": 0.5, "alignment": 0.5}
MAY_BE_NEGATIVE = ("kid", *TEXT_SCORES)

OBJECTIVES = {
    **dict.fromkeys(FORECAST_TASKS, Objective({"crps": 0.5, "mase": 0.5}, "ratio", FLOW_SOLVERS)),
    **dict.fromkeys(
        MOLECULE_TASKS, Objective({"kabsch_rmsd_3d": 0.4} | dict.fromkeys(MOTIONS, 0.15), "ratio", FLOW_SOLVERS, 2)
    ),
    **dict.fromkeys(IMAGE_TASKS, Objective({"kid": 1.0}, "lower")),
    "sana": Objective(TEXT_SCORES, "higher"),
    "sd15": Objective(TEXT_SCORES, "higher", ("ipndm_v", "ipndm")),
}
LPIPS = Objective({"lpips": 1.0}, "lower")


def is_lpips(image_objective: Mapping[str, Any]) -> bool:
    return image_objective.get("protocol") == "paired-lpips-v1"


def objective_of(row: Mapping[str, Any]) -> Objective:
    return LPIPS if is_lpips(row.get("image_objective") or {}) else OBJECTIVES[row["task"]]

"""The 25 named clocks of GenODE's reference pool. Each is defined by a source grid."""

import math
import tomllib
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from runner.clocks.density import Vector, grid_to_density
from runner.contract.errors import InputError
from runner.resources import DATA

UNIFORM = "uniform"
REVERSED = "_reversed"

_FIRST_SD15_ALPHA = 1 - math.sqrt(0.00085) ** 2
AYS_TIMESTEPS = (999, 850, 736, 645, 545, 455, 343, 233, 124, 24, 0)
AYS_SIGMAS = (
    *(14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152),
    math.sqrt((1 - _FIRST_SD15_ALPHA) / _FIRST_SD15_ALPHA),
)
GITS_SIGMAS = (80, 10.9836, 3.8811, 1.584, 0.5666, 0.1698, 0.002)


def _even(steps: int) -> Vector:
    return np.linspace(0, 1, steps + 1)


def _progress(levels: Sequence[float]) -> Vector:
    values = np.asarray(levels, np.float64)
    progress: Vector = (values[0] - values) / (values[0] - values[-1])
    return progress


def _resampled(levels: Sequence[float], steps: int) -> Vector:
    return np.interp(_even(steps), _even(len(levels) - 1), _progress(levels))


def _tabulated(column: str, steps: int) -> Vector:
    tables = tomllib.loads((DATA / "manifests" / "ots_tables.toml").read_text())
    if str(steps) not in tables:
        raise InputError(f"The ots clocks have no table for {steps} steps.", f"They exist for: {', '.join(tables)}.")
    return _progress(tables[str(steps)][column])


def _late(power: float, steps: int) -> Vector:
    return 1 - (1 - _even(steps)) ** power


SOURCES: dict[str, Callable[[int], Vector]] = {
    UNIFORM: _even,
    "ays_sd15_native": partial(_resampled, AYS_TIMESTEPS),
    "ays_sd15_log_sigma": partial(_resampled, list(map(math.log, AYS_SIGMAS))),
    "gits_cifar10_native": partial(_resampled, GITS_SIGMAS),
    "gits_cifar10_log_sigma": partial(_resampled, list(map(math.log, GITS_SIGMAS))),
    "ots_vp_linear_native": partial(_tabulated, "times"),
    "ots_vp_linear_log_sigma": partial(_tabulated, "lambdas"),
    **{f"late_p_{power:g}".replace(".", "p"): partial(_late, power) for power in (1.5, 2.0, 3.0, 4.0, 8.0)},
    "flowts_power_0p03": lambda steps: _even(steps) ** 0.03,
}
NAMES = (*SOURCES, *(name + REVERSED for name in SOURCES if name != UNIFORM))


def source_grid(name: str, steps: int) -> Vector:
    grid = (
        1 - source_grid(name.removesuffix(REVERSED), steps)[::-1] if name.endswith(REVERSED) else SOURCES[name](steps)
    )
    grid[0], grid[-1] = 0, 1
    if not (np.diff(grid) > 0).all():
        raise InputError(f"At {steps} steps, nodes of the clock {name} coincide.", "Take fewer steps.")
    return grid


@cache
def reference_mass(name: str, steps: int) -> tuple[float, ...]:
    return tuple(grid_to_density(source_grid(name, steps)).tolist())

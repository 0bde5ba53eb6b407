"""Between 64 masses and a time grid. Stored grids are compared exactly, so the order of operations is fixed."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.contract.errors import InputError
from runner.digests import digest_bytes

Vector = NDArray[np.float64]

BINS = 64
EDGES = np.linspace(0, 1, BINS + 1)
SUM_TOLERANCE = 1e-7 + 1e-12
UNIFORM_SHARE = 1e-8
SMALLEST_STEP = 1e-8


def checked_mass(values: Any) -> Vector:
    remedy = f"Give {BINS} finite numbers, none negative, that sum to 1."
    try:
        mass = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        mass = np.asarray(None)
    if mass.dtype.kind not in "fiu" or mass.ndim != 1:
        raise InputError("density_mass is not a list of numbers.", remedy)
    mass = mass.astype(np.float64)
    if len(mass) != BINS:
        raise InputError(f"density_mass has {len(mass)} values.", remedy)
    if len(wrong := np.flatnonzero(~np.isfinite(mass) | (mass < 0))):
        raise InputError(f"density_mass[{wrong[0]}] is {mass[wrong[0]]}.", remedy)
    if abs(mass.sum() - 1) > SUM_TOLERANCE:
        raise InputError(f"density_mass sums to {mass.sum():.10g}.", f"{remedy} Divide by the sum; keep all digits.")
    return mass


def density_identity(mass: Any) -> str:
    return digest_bytes(np.asarray(mass, "<f8").tobytes())


def density_to_grid(mass: Vector, steps: int) -> list[float]:
    """Every step covers an equal share of the mass."""
    mixed = (1 - UNIFORM_SHARE) * mass + UNIFORM_SHARE / BINS
    cumulative = np.concatenate([[0], np.cumsum(mixed / mixed.sum())])
    cumulative[-1] = 1
    grid: list[float] = np.interp(np.linspace(0, 1, steps + 1), cumulative, EDGES).tolist()
    grid[0], grid[-1] = 0.0, 1.0
    for node in range(1, steps):
        if grid[node] <= grid[node - 1]:
            grid[node] = min(1.0, grid[node - 1] + SMALLEST_STEP)
    if not (np.diff(np.asarray(grid, np.float32)) > 0).all():
        raise InputError(
            f"density_mass gives a time_grid of {steps} steps whose nodes coincide in float32.",
            "Spread the mass, or take fewer steps.",
        )
    return grid


def grid_to_density(grid: Vector) -> Vector:
    """Each step's equal share, spread over the bins that it covers."""
    mass, steps = np.zeros(BINS), len(grid) - 1
    for start, stop in pairwise(grid):
        overlaps = np.minimum(stop, EDGES[1:]) - np.maximum(start, EDGES[:-1])
        mass += 1 / (steps * (stop - start)) * overlaps.clip(0)
    normalised: Vector = mass / mass.sum()
    return normalised

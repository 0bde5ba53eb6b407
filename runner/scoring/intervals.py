"""Intervals from one number per sample: its score, or its influence on FID or KID."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Spread:
    """The standard error of a mean, and the degrees of freedom behind it."""

    error: float
    degrees: int

    def margin(self, tail: float = 0.025) -> float:
        return float(stdtrit(self.degrees, 1 - tail)) * self.error


def spread(values: Sequence[float], groups: Sequence[str], extra_variance: float = 0) -> Spread | None:
    """Samples of one group (a prompt, a place) are not independent, so the groups are the units."""
    index: dict[str, int] = {}
    members = [index.setdefault(group, len(index)) for group in groups]
    if (count := len(index)) < 2:
        return None
    sums = np.bincount(members, np.asarray(values) - np.mean(values))
    variance = count / (count - 1) * float(sums @ sums) / len(values) ** 2
    return Spread((variance + extra_variance) ** 0.5, count - 1)


def interval(
    centre: float, values: Sequence[float | None], groups: Sequence[str], extra_variance: float = 0
) -> tuple[float, float] | None:
    known = [(value, group) for value, group in zip(values, groups, strict=True) if value is not None]
    found = spread([value for value, _ in known], [group for _, group in known], extra_variance)
    return None if found is None else (centre - found.margin(), centre + found.margin())

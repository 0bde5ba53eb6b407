"""Intervals from one number per sample: its score, or its influence on FID or KID."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

TAIL = 0.025
MANY_DEGREES = 2000


def student_quantile(degrees: int, tail: float) -> float:
    """With many degrees a series in 1/degrees is right to 8 digits, which spares a large comparison SciPy's import."""
    if degrees < MANY_DEGREES:
        from scipy.special import stdtrit

        return float(stdtrit(degrees, 1 - tail))
    z = NormalDist().inv_cdf(1 - tail)
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)


@dataclass(frozen=True)
class Spread:
    """The standard error of a mean or a difference, and the degrees of freedom behind it."""

    error: float
    degrees: int
    # The part of the variance that more samples do not shrink.
    extra_variance: float = 0

    def margin(self, tail: float = TAIL) -> float:
        return student_quantile(self.degrees, tail) * self.error

    def with_more_samples(self, factor: float) -> "Spread":
        variance = max(self.error**2 - self.extra_variance, 0) / factor + self.extra_variance
        return Spread(variance**0.5, int((self.degrees + 1) * factor) - 1, self.extra_variance)


@dataclass(frozen=True)
class Observed:
    """One run's number for each sample, NaN or None where it has none, and each sample's group."""

    values: ArrayLike | Sequence[float | None]
    groups: ArrayLike
    extra_variance: float = 0


def group_numbers(*runs: Sequence[str]) -> list[NDArray[np.intp]]:
    """A number for each sample's group, the same in all of the runs."""
    numbers: dict[str, int] = {}
    return [np.array([numbers.setdefault(group, len(numbers)) for group in groups], np.intp) for groups in runs]


def spread(values: Sequence[float | None], groups: Sequence[str], extra_variance: float = 0) -> Spread | None:
    """Samples of one group (a prompt, a place) are not independent, so the groups are the units."""
    return _spread_of(*_shares(Observed(values, group_numbers(groups)[0]), len(groups)), extra_variance)


def difference_spread(first: Observed, second: Observed, *, same_subsets: bool = False) -> Spread | None:
    """What a group does to both runs cancels. So this is the paired error, the unpaired one, and all between.

    `same_subsets`: the estimator drew the same samples from both runs, so that its own noise cancels as theirs does.
    """
    size = np.size(first.groups) + np.size(second.groups)
    (ours, our_count), (theirs, their_count) = _shares(first, size), _shares(second, size)
    if (count := min(our_count, their_count)) < 2:
        return None
    variance, extra = float(np.square(theirs - ours).sum()), first.extra_variance + second.extra_variance
    if same_subsets and (unpaired := float(np.square(ours).sum() + np.square(theirs).sum())):
        extra *= variance / unpaired
    return Spread((variance + extra) ** 0.5, count - 1, extra)


def interval(
    centre: float,
    values: Sequence[float | None],
    groups: Sequence[str],
    extra_variance: float = 0,
    *,
    skewed: bool = False,
) -> tuple[float, float] | None:
    """Student's interval. `skewed` is for squared distances (FID, KID), whose influence values have a long tail."""
    shares, count = _shares(Observed(values, group_numbers(groups)[0]), len(groups))
    if (found := _spread_of(shares, count, extra_variance)) is None:
        return None
    margin, lean, growth = found.margin(), 0.0, 0.0
    if skewed and found.error:
        # The first Cornish-Fisher term of the t statistic.
        lean = float(np.sum((shares / found.error) ** 3)) * (2 * (margin / found.error) ** 2 + 1) / 6 * found.error
        # A square's error grows with it, so the upper end is taken on the root's scale; near zero the term is capped.
        growth = margin**2 / (4 * max(centre, margin))
    return centre - margin + min(lean, 0), centre + margin + max(lean, 0) + growth


def _spread_of(shares: NDArray[np.float64], count: int, extra_variance: float) -> Spread | None:
    return Spread((float(shares @ shares) + extra_variance) ** 0.5, count - 1, extra_variance) if count > 1 else None


def _shares(observed: Observed, size: int) -> tuple[NDArray[np.float64], int]:
    """Each group's share of the error of the mean, whose squares add up to its variance; and how many groups count."""
    values = np.asarray(observed.values, np.float64)
    known = ~np.isnan(values)
    values, members = values[known], np.asarray(observed.groups, np.intp)[known]
    if (count := int(np.count_nonzero(np.bincount(members)))) < 2:
        return np.zeros(size), count
    return np.bincount(members, values - values.mean(), size) * ((count / (count - 1)) ** 0.5 / len(values)), count

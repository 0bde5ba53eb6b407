"""How far one run's metric is from the base's, and whether noise or FID's bias could explain that."""

from dataclasses import dataclass
from typing import Literal

from runner.results import Metric
from runner.results.comparison import Difference, Verdict
from runner.results.record import Record
from runner.scoring.intervals import TAIL, Observed, Spread, difference_spread, group_numbers

# Scores are computed in float32, so a smaller relative difference is rounding.
ROUNDING = 1e-7
# FID's bias is not quite linear in 1/N. The extrapolation may be off by this share of what it corrects.
EXTRAPOLATION_ERROR = 0.5

Finding = Literal["shown", "bias", "unclear"]


@dataclass(frozen=True)
class Gap:
    base: Metric
    other: Metric
    spread: Spread | None

    @property
    def difference(self) -> float:
        difference = self.other.value - self.base.value
        return difference if abs(difference) > ROUNDING * abs(self.base.value) else 0.0

    @property
    def worse(self) -> int:
        """The sign of a regression."""
        return 1 if self.base.direction == "lower" else -1

    @property
    def is_biased(self) -> bool:
        return "extrapolated" in self.base.details

    @property
    def extrapolated(self) -> float | None:
        ours, theirs = self.base.details.get("extrapolated"), self.other.details.get("extrapolated")
        return None if ours is None or theirs is None else theirs - ours

    def interval(self, tail: float = TAIL) -> tuple[float, float] | None:
        if self.spread is None:
            return None
        return self.difference - self.spread.margin(tail), self.difference + self.spread.margin(tail)

    def exceeds(self, sign: int, threshold: float = 0, tail: float = TAIL) -> Finding:
        """Whether the difference lies beyond the threshold on that side, at this sample count and at any."""
        assert self.spread
        needed = threshold + self.spread.margin(tail)
        here = sign * self.difference > needed
        if (limit := self.extrapolated) is None:
            in_the_limit = here and not self.is_biased
        else:
            in_the_limit = sign * limit - EXTRAPOLATION_ERROR * abs(self.difference - limit) > needed
        return "shown" if here and in_the_limit else "bias" if here or in_the_limit else "unclear"

    @property
    def verdict(self) -> Verdict:
        if self.spread is None:
            return "no interval"
        worse, better = self.exceeds(self.worse), self.exceeds(-self.worse)
        if "bias" in (worse, better):
            return "depends on sample count"
        return "worse" if worse == "shown" else "better" if better == "shown" else "no clear difference"

    def describe(self) -> Difference:
        return Difference(
            direction=self.base.direction,
            base=self.base.value,
            value=self.other.value,
            difference=self.difference,
            ci95=self.interval(),
            extrapolated=self.extrapolated,
            groups=self.spread.degrees + 1 if self.spread else None,
            verdict=self.verdict,
        )


def gaps_between(base: Record, other: Record) -> dict[str, Gap]:
    """For each metric that both have."""
    our_groups, their_groups = group_numbers(base.clusters, other.clusters)
    same_order, gaps = base.ids == other.ids, {}
    for name, ours in base.evaluation.metrics.items():
        if (theirs := other.evaluation.metrics.get(name)) is None:
            continue
        spread, our_values, their_values = None, base.column(name), other.column(name)
        if our_values is not None and their_values is not None:
            spread = difference_spread(
                Observed(our_values, our_groups, ours.extra_variance),
                Observed(their_values, their_groups, theirs.extra_variance),
                same_subsets=same_order and ours.count == theirs.count and _share_a_reference(base, other),
            )
        gaps[name] = Gap(ours, theirs, spread)
    return gaps


def _share_a_reference(base: Record, other: Record) -> bool:
    ours, theirs = (record.evaluation.protocol.get("reference") for record in (base, other))
    return ours == theirs and not base.has_own_reference

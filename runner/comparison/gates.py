"""--fail-if-worse: a gate fails on a regression that is shown, and never passes for want of evidence."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from runner.comparison.gap import Gap
from runner.contract.errors import InputError
from runner.results.comparison import Gate
from runner.scoring.intervals import TAIL, Spread
from runner.text import interval_text, listed, number, signed

# "Detectable" means missed at most this often.
MISSES = 0.2
MOST_SAMPLES = 10_000_000
# A Fréchet distance has an interval above this many samples, and an extrapolation above twice as many.
FEATURE_DIMENSIONS = {"fid": 2048, "fd_dinov2": 1024, "fd_dinov2_small": 384, "fd_clip": 512}

Margins = str | Iterable[str] | Mapping[str, float]


def parse_margins(given: Margins, flag: str) -> dict[str, float]:
    """Margins by metric."""
    margins: dict[str, float] = {}
    for text in [f"{name}:{margin}" for name, margin in given.items()] if isinstance(given, Mapping) else listed(given):
        name, colon, written = text.strip().partition(":")
        try:
            margin = float(written) if colon else 0.0
        except ValueError:
            margin = math.nan
        if not name or not 0 <= margin < math.inf:
            raise InputError(
                f"{flag} cannot be {text!r}.",
                "Write METRIC or METRIC:MARGIN, with a margin of 0 or more in the metric's own units.",
            )
        if margins.setdefault(name, margin) != margin:
            raise InputError(f"{flag} gives {name} two margins.", "Keep one.")
    return margins


def judge(gap: Gap, margin: float, gates: int, samples: int) -> Gate:
    """`gates` is how many are judged together; they share one chance of a false alarm (Bonferroni)."""
    if gap.spread is None:
        return _without_interval(gap, margin, samples)
    tail = TAIL / gates
    resolution, interval = _resolution(gap.spread, tail), gap.interval(tail)
    finding = gap.exceeds(gap.worse, margin, tail)
    is_within = gap.worse * gap.difference + gap.spread.margin(tail) <= margin
    needed = None
    if finding == "shown":
        outcome, reason = "failed", f"Worse by more than the margin of {margin:g}."
    elif finding == "bias":
        needed = _samples_to_outgrow_bias(gap, samples, tail)
        outcome, reason = "undecided", f"Whether it is worse depends on the sample count. {_asking_for(needed)}"
    elif 0 < margin < resolution and not is_within:
        needed = _samples_to_resolve(gap.spread, margin, samples, tail)
        outcome, reason = "undecided", f"Too few samples to resolve a margin of {margin:g}. {_asking_for(needed)}"
    else:
        outcome, reason = "passed", f"No regression beyond the margin of {margin:g} is shown."
    evidence = (
        f"The difference is {signed(gap.difference)} ({100 - 200 * tail:.4g}% interval {interval_text(interval)}); "
        f"{samples:,} samples can detect a regression of {number(margin + resolution)}."
    )
    return Gate(
        margin=margin,
        outcome=outcome,
        interval=interval,
        detectable=margin + resolution,
        samples_needed=needed,
        message=f"{reason} {evidence}",
    )


def _resolution(spread: Spread, tail: float) -> float:
    """How far beyond the margin a regression must be for the gate to find it."""
    return spread.margin(tail) + spread.margin(MISSES)


def _samples_to_resolve(spread: Spread, margin: float, samples: int, tail: float) -> int | None:
    counts = range(samples + 1, MOST_SAMPLES)
    first = bisect_left(counts, True, key=lambda n: _resolution(spread.with_more_samples(n / samples), tail) <= margin)
    return counts[first] if first < len(counts) else None


def _samples_to_outgrow_bias(gap: Gap, samples: int, tail: float) -> int | None:
    """Bias falls with 1/N and noise with its root, so from some count on the bias is the smaller."""
    assert gap.spread
    if gap.extrapolated is None:
        return _samples_to_extrapolate(gap, samples) or 2 * samples
    bias, noise = gap.difference - gap.extrapolated, gap.spread.margin(tail)
    needed = samples * max(2, (bias / noise) ** 2) if noise else math.inf
    return math.ceil(needed) if needed < MOST_SAMPLES else None


def _samples_to_extrapolate(gap: Gap, samples: int) -> int | None:
    """Each seed of the prompts is measured apart, so each needs that many."""
    dimensions = FEATURE_DIMENSIONS.get(gap.base.definition)
    seeds = max(round(samples / (gap.other.count or samples or 1)), 1)
    return dimensions and 2 * (dimensions + 1) * seeds


def _without_interval(gap: Gap, margin: float, samples: int) -> Gate:
    needed = None
    if gap.base.count is None or gap.other.count is None or not samples:
        reason = "A statistics file gives no interval. Score the images."
    elif gap.is_biased:
        needed = _samples_to_extrapolate(gap, samples)
        reason = "There is no interval without more samples than feature dimensions. "
        reason += _asking_for(needed) if needed else "Its gate needs over twice as many."
    elif samples < 3:
        needed, reason = 3, f"There is no interval. {_asking_for(3)}"
    else:
        reason = (
            "There is no interval: IS, precision and recall have none at any sample count, and other metrics "
            "need samples from at least 2 prompts, places or series."
        )
    return Gate(margin=margin, outcome="undecided", samples_needed=needed, message=reason)


def _asking_for(needed: int | None) -> str:
    if needed is None:
        return f"Not even {MOST_SAMPLES:,} samples would do; widen the margin."
    return f"It needs about {needed:,} samples in each run."

"""The report's charts, as geometry. The template draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runner.report.tables import shared_metrics
from runner.results.comparison import Comparison, Difference
from runner.results.record import Record

BINS = 30
TICKS = 4


class Point(NamedTuple):
    x: float
    y: float
    ci95: tuple[float, float] | None = None


class Series(NamedTuple):
    # Decides the colour; None for a line through several runs.
    run: int | None
    points: list[Point]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @staticmethod
    def around(values: Sequence[float]) -> "Axis":
        low, high = min(values), max(values)
        room = (high - low) / 20 or abs(high) / 20 or 1
        return Axis(low - room, high + room)

    def share(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low), 4)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / (TICKS + 1)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Chart:
    def __init__(self, title: str, x_title: str, series: list[Series], *, filled: bool = False) -> None:
        self.title, self.x_title, self.series, self.filled = title, x_title, series, filled
        points = [point for line in series for point in line.points]
        self.x = Axis.around([point.x for point in points])
        self.y = Axis.around([value for point in points for value in (point.y, *(point.ci95 or ()))])


def distributions(records: Sequence[Record]) -> Iterator[Chart]:
    """Of scores. Influence values describe no sample's quality."""
    for name in records[0].evaluation.metrics:
        columns = {run: record.columns[name] for run, record in enumerate(records) if name in record.columns}
        known = {run: c[np.isfinite(c)].astype(float) for run, c in columns.items() if np.isfinite(c).any()}
        if known:
            bins = min(BINS, 2 * math.isqrt(max(map(len, known.values()))))
            edges = np.histogram_bin_edges(np.concatenate(list(known.values())), bins)
            outlines = []
            for run, values in known.items():
                heights = [0, *np.repeat(100 * np.histogram(values, edges)[0] / len(values), 2), 0]
                outlines.append(Series(run, [Point(x, y) for x, y in zip(np.repeat(edges, 2), heights, strict=True)]))
            yield Chart(f"{name}, % of samples", name, outlines, filled=True)


def curves(records: Sequence[Record]) -> Iterator[Chart]:
    for name in records[0].evaluation.metrics:
        lines = [
            Series(run, [Point(at.count, at.metrics[name]) for at in record.evaluation.curve if name in at.metrics])
            for run, record in enumerate(records)
        ]
        if any(len(line.points) > 1 for line in lines):
            yield Chart(name, "samples", lines)


def costs(comparison: Comparison) -> Iterator[Chart]:
    """Against steps where they differ, since those do not depend on the machine; else against seconds."""
    unit = "steps" if len({run.steps for run in comparison.runs}) > 1 else "seconds"
    spent = [getattr(run, unit) for run in comparison.runs]
    if None in spent:
        return
    for name in shared_metrics(comparison):
        estimates = [run.metrics[name] for run in comparison.runs]
        points = [Point(cost, found.value, found.ci95) for cost, found in zip(spent, estimates, strict=True)]
        trend = [Series(None, sorted(Point(p.x, p.y) for p in points))] if len(set(spent)) == len(spent) else []
        title = f"{name} ({comparison.contrasts[0].metrics[name].direction} is better)"
        yield Chart(title, unit, trend + [Series(run, [point]) for run, point in enumerate(points)])


def interval_bar(difference: Difference) -> list[float] | None:
    """The interval's ends and centre in percent of a bar that has zero in its middle and better on its right."""
    if difference.ci95 is None:
        return None
    reach = (max(map(abs, difference.ci95)) or 1) * (1 if difference.direction == "higher" else -1)
    return sorted(round(50 + 45 * value / reach, 1) for value in (*difference.ci95, difference.difference))

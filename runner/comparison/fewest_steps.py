"""The fewest steps that are shown to be no worse than a run with more.

"No clear difference" is not that: a small run shows no difference from anything. A run is no worse only where the
whole 95% interval of its loss lies within the margin, for every metric. Step counts are tried from the most down and
the search stops at the first that fails, so trying several needs no correction.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from runner.comparison.gap import Gap, gaps_between
from runner.comparison.notes import model_digests
from runner.digests import digest_json
from runner.results.comparison import FewerSteps, FewestSteps, Loss
from runner.results.record import Record
from runner.text import number

STEPS = "sampler.steps"


def fewest_steps(
    records: Sequence[Record], varied: Mapping[str, list[Any]], margins: Mapping[str, float]
) -> Iterator[FewestSteps]:
    """An answer for each series of runs that differ in steps alone."""
    if STEPS not in varied or not all(isinstance(steps, int) for steps in varied[STEPS]):
        return
    series: dict[str, dict[int, Record]] = defaultdict(dict)
    for position, record in enumerate(records):
        others = [values[position] for name, values in varied.items() if name != STEPS]
        # A density file gives each step count another grid.
        settings = [value for value in others if not isinstance(value, list)]
        series[digest_json([model_digests(record.evaluation), settings])].setdefault(varied[STEPS][position], record)
    for runs in series.values():
        if len(runs) > 1:
            first = next(iter(runs))
            yield _answer(runs, max(runs) if first == min(runs) else first, margins)


def _answer(runs: Mapping[int, Record], most: int, margins: Mapping[str, float]) -> FewestSteps:
    fewer = [_judged(runs[most], runs[steps], steps, margins) for steps in sorted(runs, reverse=True) if steps < most]
    shown = list(takewhile(lambda run: run.finding == "no worse", fewer))
    return FewestSteps(
        against=runs[most].label,
        against_steps=most,
        margins=dict(margins),
        steps=shown[-1].steps if shown else None,
        runs=fewer,
        message=_message(runs[most].label, most, margins, shown, fewer[len(shown) :]),
    )


def _judged(base: Record, other: Record, steps: int, margins: Mapping[str, float]) -> FewerSteps:
    """Without margins, no loss is accepted in any metric."""
    gaps = gaps_between(base, other)
    losses = {name: _loss(gaps[name], margin) for name, margin in (margins or dict.fromkeys(gaps, 0.0)).items()}
    findings = {loss.finding for loss in losses.values()}
    finding = "worse" if "worse" in findings else "no worse" if findings == {"no worse"} else "not shown"
    return FewerSteps(run=other.label, steps=steps, finding=finding, losses=losses)


def _loss(gap: Gap, margin: float) -> Loss:
    if gap.spread is None:
        return Loss(at_most=None, finding="not shown")
    at_most = gap.worse * gap.difference + gap.spread.margin()
    if gap.exceeds(gap.worse, margin) == "shown":
        return Loss(at_most=at_most, finding="worse")
    is_identical = not gap.difference and not gap.spread.error
    if is_identical or gap.exceeds(-gap.worse, -margin) == "shown":
        return Loss(at_most=at_most, finding="no worse")
    # Inside the margin and still not shown: FID's bias could account for it, and the interval bounds nothing.
    return Loss(at_most=at_most if at_most >= margin else None, finding="not shown")


def _message(
    label: str, most: int, margins: Mapping[str, float], shown: list[FewerSteps], rest: list[FewerSteps]
) -> str:
    within = ", ".join(f"{margin:g} in {name}" for name, margin in margins.items())
    claim = f"no worse than {most} ({label})" + f", within {within}" * bool(margins)
    said = [
        f"The fewest steps shown to be {claim}: {shown[-1].steps}."
        if shown
        else f"No fewer steps are shown to be {claim}."
    ]
    said += map(_objection, rest)
    if not margins and rest:
        said.append("To accept a loss, pass --no-worse-within METRIC:MARGIN.")
    elif rest and rest[0].finding == "not shown":
        said.append("More samples may settle it.")
    return " ".join(said)


def _objection(run: FewerSteps) -> str:
    losses = {name: loss for name, loss in run.losses.items() if loss.finding == run.finding}
    if run.finding == "no worse":
        return f"At {run.steps} it passes, but does not count, since more steps did not."
    if run.finding == "worse":
        return f"At {run.steps} it is worse in {', '.join(losses)}."
    bounds = ", ".join(
        f"an unknown amount in {name}" if loss.at_most is None else f"up to {number(loss.at_most)} in {name}"
        for name, loss in losses.items()
    )
    return f"At {run.steps} it is not shown either way, and may lose {bounds}."

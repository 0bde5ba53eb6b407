"""`runner.compare`: runs against a base, with intervals, verdicts and gates. It starts no stage."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from runner.comparison.fewest_steps import fewest_steps
from runner.comparison.gap import gaps_between
from runner.comparison.gates import Margins, judge, parse_margins
from runner.comparison.notes import notes_on
from runner.comparison.protocols import varied_fields
from runner.contract.errors import InputError
from runner.results import Estimate
from runner.results.comparison import ComparedRun, Comparison, Contrast, Outcome
from runner.results.record import Record, read_records
from runner.text import listed, one_line

WORST_FIRST: tuple[Outcome, ...] = ("failed", "undecided", "passed")


def compare(
    *runs: str | Path,
    vary: str | Iterable[str] = (),
    fail_if_worse: Margins = (),
    no_worse_within: Margins = (),
    output: str | Path | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Compare each later run with the first. A run is a run folder or a baseline file.

    A gate that does not pass raises nothing: read `gate` or `exit_code`. Other failures raise `runner.RunnerError`.
    """
    margins = parse_margins(fail_if_worse, "--fail-if-worse")
    accepted = parse_margins(no_worse_within, "--no-worse-within")
    records = read_records(runs)
    comparison = compare_records(records, vary, margins, accepted)
    if output:
        from runner.comparison.formats import write_folder

        comparison.folder = Path(output).expanduser()
        write_folder(comparison, records, comparison.folder, overwrite=overwrite)
    return comparison


def compare_records(
    records: Sequence[Record], vary: str | Iterable[str], margins: Mapping[str, float], accepted: Mapping[str, float]
) -> Comparison:
    if len(records) < 2:
        raise InputError("A comparison needs at least two runs.", "Give the base first, then the others.")
    _check_gated(records, {**margins, **accepted})
    base, *others = records
    varied = varied_fields(records, listed(vary))
    answers = list(fewest_steps(records, varied, accepted))
    if accepted and not answers:
        raise InputError(
            "--no-worse-within finds the fewest steps, and no two of these runs differ in steps alone.",
            "Compare runs at several --steps, or gate with --fail-if-worse.",
        )
    contrasts: list[Contrast] = []
    notes: list[str] = []
    for other in others:
        if not (gaps := gaps_between(base, other)):
            raise InputError(f"{base.label} and {other.label} share no metric.", "Score both with the same --metrics.")
        samples = min(len(base.ids), len(other.ids))
        contrasts.append(
            Contrast(
                run=other.label,
                paired=_seed(base) == _seed(other) and not set(base.ids).isdisjoint(other.ids),
                metrics={name: gap.describe() for name, gap in gaps.items()},
                gates={n: judge(gaps[n], margin, len(margins) * len(others), samples) for n, margin in margins.items()},
            )
        )
        notes += map(one_line, notes_on(base, other, gaps))
    outcomes = {gate.outcome for contrast in contrasts for gate in contrast.gates.values()}
    return Comparison(
        runs=list(map(_summary, records)),
        varied=varied,
        contrasts=contrasts,
        gate=next((outcome for outcome in WORST_FIRST if outcome in outcomes), None),
        notes=list(dict.fromkeys(notes)),
        fewest_steps=answers,
    )


def _check_gated(records: Sequence[Record], margins: Mapping[str, float]) -> None:
    for record in records:
        if lacking := [name for name in margins if name not in record.evaluation.metrics]:
            raise InputError(
                f"{record.label} has no {', '.join(lacking)} to gate on.",
                f"Measure it there, or gate on one of: {one_line(', '.join(record.evaluation.metrics))}.",
            )


def _seed(record: Record) -> object:
    return record.evaluation.protocol.get("samples", {}).get("seed")


def _summary(record: Record) -> ComparedRun:
    evaluation = record.evaluation
    stage = evaluation.provenance.get("stages", {}).get("generate")
    steps = evaluation.protocol.get("sampler", {}).get("steps")
    return ComparedRun(
        label=record.label,
        protocol_hash=evaluation.protocol_hash,
        samples=evaluation.counts.scored,
        steps=steps if isinstance(steps, int) else None,
        seconds=round(stage["seconds"] - stage.get("reference_seconds", 0), 2) if stage else None,
        metrics={name: Estimate(value=metric.value, ci95=metric.ci95) for name, metric in evaluation.metrics.items()},
    )

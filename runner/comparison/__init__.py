"""`runner.compare`: runs against a base, with intervals, verdicts and gates. It starts no stage."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from runner.comparison.gap import gaps_between
from runner.comparison.gates import judge, parse_gates
from runner.comparison.notes import notes_on
from runner.comparison.protocols import varied_fields
from runner.contract.errors import InputError
from runner.results import Estimate
from runner.results.comparison import ComparedRun, Comparison, Contrast, Outcome
from runner.results.record import Record, read_records
from runner.text import one_line

WORST_FIRST: tuple[Outcome, ...] = ("failed", "undecided", "passed")


def compare(
    *runs: str | Path,
    vary: str | Iterable[str] = (),
    fail_if_worse: str | Iterable[str] | Mapping[str, float] = (),
    output: str | Path | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Compare each later run with the first. A run is a run folder or a baseline file.

    A gate that does not pass raises nothing: read `gate` or `exit_code`. Other failures raise `runner.RunnerError`.
    """
    margins = parse_gates(fail_if_worse if isinstance(fail_if_worse, Mapping) else _listed(fail_if_worse))
    records = read_records(runs)
    comparison = compare_records(records, vary, margins)
    if output:
        from runner.comparison.formats import write_folder

        comparison.folder = Path(output).expanduser()
        write_folder(comparison, records, comparison.folder, overwrite=overwrite)
    return comparison


def compare_records(records: Sequence[Record], vary: str | Iterable[str], margins: Mapping[str, float]) -> Comparison:
    if len(records) < 2:
        raise InputError("A comparison needs at least two runs.", "Give the base first, then the others.")
    _check_gated(records, margins)
    base, *others = records
    varied = varied_fields(records, _listed(vary))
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
    )


def _listed(given: str | Iterable[str]) -> list[str]:
    return [part.strip() for text in ([given] if isinstance(given, str) else given) for part in text.split(",")]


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

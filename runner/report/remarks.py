"""What is said under a run's metrics, in the terminal and in its report."""

from collections.abc import Iterator

from runner.results import Evaluation
from runner.text import number


def run_remarks(evaluation: Evaluation) -> Iterator[str]:
    counts = evaluation.counts
    for name, metric in evaluation.metrics.items():
        if (limit := metric.details.get("extrapolated")) is not None:
            yield f"{name} extrapolated to unlimited samples: {number(limit)}"
    for warning in evaluation.warnings:
        yield f"* {warning}"
    for row in evaluation.published:
        if row.differs:
            yield f"Not shown from {row.label}: {'; '.join(row.differs)}."
        yield from (f"{row.label}: {note}" for note in row.notes)
    for name, value in evaluation.extra.items():
        yield f"{name}: {value}"
    if counts.skipped_files:
        yield f"Skipped {counts.skipped_files:,} hidden or non-image files."
    if counts.converted:
        yield f"Converted: {', '.join(f'{kind} {count:,}' for kind, count in counts.converted.items())}."

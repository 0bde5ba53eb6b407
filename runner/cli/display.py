"""Tables for the terminal. Cells are plain text, whatever a prompt or file name holds."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.results import Estimate, Evaluation

CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(CONTROL.sub("?", str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.4f}" if abs(value) >= 0.01 or not value else f"{value:.3g}"


def _interval(estimate: "Estimate") -> str:
    return " to ".join(map(number, estimate.ci95)) if estimate.ci95 else "-"


def show_evaluation(evaluation: "Evaluation", *, as_json: bool) -> None:
    if as_json:
        print(evaluation.model_dump_json(indent=2))
        return
    names, figures = list(evaluation.metrics), [row for row in evaluation.published if row.values]
    rows: list[list[object]] = [
        [name, number(metric.value) + "*" * (not metric.comparable), _interval(metric), metric.count or "?"]
        + [metric.direction, metric.summary]
        + [(figure.values or {}).get(name, "-") for figure in figures]
        for name, metric in evaluation.metrics.items()
    ]
    if rows:
        show_table(
            [
                "metric",
                "value",
                "95% interval",
                "samples",
                "better",
                "definition",
                *(f.label for f in figures),
            ],
            rows,
        )
    breakdowns = {
        "category": {c: {n: e.value for n, e in values.items()} for c, values in evaluation.categories.items()},
        "samples": {str(point.count): point.metrics for point in evaluation.curve},
    }
    for title, breakdown in breakdowns.items():
        if breakdown:
            print()
            cells = ([key, *(number(v[n]) if n in v else "-" for n in names)] for key, v in breakdown.items())
            show_table([title, *names], cells)
    print()
    for remark in _remarks(evaluation):
        print(CONTROL.sub("?", remark))


def _remarks(evaluation: "Evaluation") -> Iterable[str]:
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
    yield f"Protocol {evaluation.protocol_hash[:12]}. Results are in {evaluation.folder}"

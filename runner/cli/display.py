"""Tables for the terminal. Cells are plain text, whatever a prompt or file name holds."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from runner.text import interval_text, number, printable

if TYPE_CHECKING:
    from runner.results import Evaluation


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_rows(rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    show_json(rows) if as_json else show_table(list(rows[0]), [list(row.values()) for row in rows])


def show_evaluation(evaluation: "Evaluation", *, as_json: bool) -> None:
    from runner.report.remarks import run_remarks

    if as_json:
        print(evaluation.model_dump_json(indent=2))
        return
    names, figures = list(evaluation.metrics), [row for row in evaluation.published if row.values]
    rows: list[list[object]] = [
        [name, number(metric.value) + "*" * (not metric.comparable), interval_text(metric.ci95), metric.count or "?"]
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
    for remark in run_remarks(evaluation):
        print(printable(remark))
    if evaluation.metrics:
        print(f"To quote: {evaluation.statement()}")
    print(printable(f"Protocol {evaluation.protocol_hash[:12]}. Results are in {evaluation.folder}"))

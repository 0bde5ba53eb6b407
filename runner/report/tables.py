"""A comparison in words and cells, the same for the terminal, Markdown and HTML."""

from collections.abc import Iterator
from typing import NamedTuple

from runner.results.comparison import Comparison, Contrast
from runner.text import interval_text, number, setting_text, signed


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(comparison: Comparison) -> Iterator[Table]:
    for contrast in comparison.contrasts:
        yield difference_table(comparison, contrast)
    yield from overview_tables(comparison)


def overview_tables(comparison: Comparison) -> Iterator[Table]:
    runs = comparison.runs
    if comparison.varied:
        rows = [[name, *map(setting_text, values)] for name, values in comparison.varied.items()]
        yield Table("What was varied", ["field", *(run.label for run in runs)], rows)
    if all(run.seconds is not None for run in runs):
        names = shared_metrics(comparison)
        rows = [
            [
                str(order),
                run.label,
                str(run.steps or "-"),
                f"{run.seconds:.1f}",
                *(number(run.metrics[n].value) for n in names),
            ]
            for order, run in enumerate(runs, 1)
        ]
        yield Table("Quality against cost", ["#", "run", "steps", "seconds", *names], rows)


def difference_table(comparison: Comparison, contrast: Contrast) -> Table:
    base, pairing = comparison.runs[0].label, "paired by sample" if contrast.paired else "other samples or seeds"
    rows = [
        [name, d.direction, number(d.base), number(d.value), signed(d.difference), interval_text(d.ci95), d.verdict]
        for name, d in contrast.metrics.items()
    ]
    header = ["metric", "better", base, contrast.run, "difference", "95% interval", "verdict"]
    return Table(f"Run {contrast.run} against {base} ({pairing})", header, rows)


def shared_metrics(comparison: Comparison) -> list[str]:
    return [name for name in comparison.runs[0].metrics if all(name in run.metrics for run in comparison.runs)]


def gate_lines(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each gate's outcome, and its sentence."""
    for contrast in comparison.contrasts:
        for name, gate in contrast.gates.items():
            yield gate.outcome, f"Gate {gate.outcome} on {name} of {contrast.run}. {gate.message}"


def remarks(comparison: Comparison) -> list[str]:
    answers = [answer.message for answer in comparison.fewest_steps]
    return [*(f"Note: {note}" for note in comparison.notes), *answers, *(line for _, line in gate_lines(comparison))]

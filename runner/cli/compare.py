"""`runner compare`."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from runner.cli.display import show_table
from runner.cli.flags import AsJson
from runner.contract.errors import InputError
from runner.text import printable

if TYPE_CHECKING:
    from runner.results.comparison import Comparison

Format = Literal["table", "json", "markdown", "junit"]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD", help="What the experiment changed: steps, clock, guidance, dtype, seed, model, ..."),
]
NoWorseWithin = Annotated[
    list[str] | None,
    typer.Option(metavar="METRIC:MARGIN", help="Among runs at several steps, find the fewest that lose at most this."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier command wrote there.")]


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders or baseline files. The first is the base.")],
    vary: Vary = None,
    fail_if_worse: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC[:MARGIN]", help="Exit 1 on a regression beyond the margin, 2 if that is unknown."),
    ] = None,
    no_worse_within: NoWorseWithin = None,
    format: Annotated[Format, typer.Option(help="What to print.")] = "table",
    output: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write report.html, and the result in every format.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Say whether runs are better or worse than a base."""
    gc.disable()  # The rows hold no cycles, and the process ends soon.
    from runner import comparison

    if as_json and format not in ("table", "json"):
        raise InputError(f"--json and --format {format} ask for different things.", "Keep one, or use --output.")
    found = comparison.compare(
        *runs,
        vary=vary or (),
        fail_if_worse=fail_if_worse or (),
        no_worse_within=no_worse_within or (),
        output=output,
        overwrite=overwrite,
    )
    show_comparison(found, "json" if as_json else format)
    gc.freeze()
    raise typer.Exit(found.exit_code)


def show_comparison(comparison: "Comparison", format: Format) -> None:
    from runner.comparison.formats import FORMATS
    from runner.report import REPORT_NAME
    from runner.report.tables import gate_lines, remarks, tables

    if format == "table":
        for table in tables(comparison):
            print(table.title)
            show_table(table.header, table.rows)
            print()
        for remark in remarks(comparison):
            print(remark)
        if comparison.folder:
            print(printable(f"The report is {comparison.folder / REPORT_NAME}"))
    else:
        print(FORMATS[format](comparison), end="")
    # Standard error says why the command failed, wherever the result goes.
    for outcome, line in gate_lines(comparison):
        if outcome != "passed" and not (format == "table" and sys.stdout.isatty()):
            print(line, file=sys.stderr)

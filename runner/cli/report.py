"""`runner report`."""

from pathlib import Path
from typing import Annotated

import typer

from runner.cli.compare import Overwrite, Vary
from runner.text import printable


def report(
    runs: Annotated[list[Path], typer.Argument(help="One run, or a base and the runs to compare with it.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: report.html, for one run in its folder.")
    ] = None,
    vary: Vary = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the HTML report of a run or a comparison."""
    from runner.comparison.reports import write_report

    print(printable(f"The report is {write_report(*runs, output=output, vary=vary or (), overwrite=overwrite)}"))

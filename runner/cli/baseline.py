"""`runner baseline`."""

from pathlib import Path
from typing import Annotated

import typer

from runner.contract.errors import InputError
from runner.text import printable


def baseline(
    run: Annotated[Path, typer.Argument(help="A finished run folder.")],
    file: Annotated[Path, typer.Argument(help="The baseline file.")] = Path("baseline.json"),
    update: Annotated[bool, typer.Option("--update", help="Replace the baseline that is there.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Save nothing; exit 3 if its protocol, lock or device is not the run's.")
    ] = False,
) -> None:
    """Save a run as a small file to commit and compare against."""
    from runner.comparison.baselines import check_baseline, save_baseline

    if check and update:
        raise InputError("--check saves nothing, so there is nothing to --update.", "Keep one.")
    if check:
        check_baseline(run, file)
        print(printable(f"The baseline {file} has the protocol, locks and device of {run}."))
    else:
        size = save_baseline(run, file, update=update).stat().st_size
        print(printable(f"Saved {run} as {file} ({size / 1000:,.0f} kB)."))

"""`runner collect`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from runner.cli.display import show_json
from runner.cli.flags import AsJson, with_flags
from runner.options import Setup

NewOutput = Annotated[Path | None, typer.Option(metavar="FOLDER", help="A new folder, in place of the config's.")]


@with_flags(Setup)
def collect(
    config: Annotated[Path, typer.Argument(help="A GenODE collector's config; without --plan, a report's.")],
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="GenODE's collection manifest.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Compute the contexts anew; without --plan, the report's anchors too.")
    ] = False,
    output: NewOutput = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure the requests of a GenODE plan."""
    from runner.genode.collect import collect

    done = collect(config, plan=plan, again=again, output=output, **options)
    if as_json:
        show_json(done)
        return
    print(f"Collected {done['rows']:,} rows in {done['output']}")
    if "largest_change" in done:
        print(f"The metrics differ from the stored ones by up to {done['largest_change']:.3g}.")
    evidence = ["--evidence", done["evidence"]] if "evidence" in done else []
    print("For a report:", shlex.join(["runner", "measure", done["report_config"], *evidence, "--clock", "late_p_2"]))

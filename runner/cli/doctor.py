"""`runner doctor`."""

from typing import Any

import typer

from runner.cli.display import show_json, show_table
from runner.cli.flags import AsJson, with_flags
from runner.options import Setup


@with_flags(Setup)
def doctor(as_json: AsJson = False, **options: Any) -> None:
    """Check the engine, GPU, disk, environments and assets."""
    from runner.doctor import diagnose

    findings = diagnose(**options)
    if as_json:
        show_json([vars(finding) for finding in findings])
    else:
        show_table(["check", "state", "finding"], [(f.check, f.level, f"{f.detail} {f.remedy}") for f in findings])
    raise typer.Exit(max(finding.exit_code for finding in findings))

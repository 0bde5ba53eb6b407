"""`runner measure`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from runner.cli.collect import NewOutput
from runner.cli.display import show_json, show_table
from runner.cli.flags import AsJson, with_flags
from runner.options import Setup
from runner.text import interval_text, number


@with_flags(Setup)
def measure(
    config: Annotated[Path, typer.Argument(help="A GenODE report's config.")],
    clock: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="A named clock, or a density file.")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="A function or candidate object; or MODULE:NAME.")
    ] = None,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="The function draws for each member.")] = False,
    evidence: Annotated[
        Path | None, typer.Option(metavar="FILE", help="All collected rows: they give the panel and the calibration.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A calibration, an earlier report, or rows to fit one to.")
    ] = None,
    output: NewOutput = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure a candidate clock against uniform anchors, on the same noise."""
    from runner.genode.measure import measure

    terms = {"evidence": evidence, "calibration": calibration, "output": output}
    report = measure(config, clock=clock, policy=policy, stochastic=stochastic, **terms, **options)
    (show_json if as_json else _show_report)(report)


def _show_report(report: dict[str, Any]) -> None:
    rows = []
    for line in (line for line in report["summary"] if line["schedule"] != "uniform"):
        setting = [line["solver"], line["nfe"], line["independent_units"]]
        for name, change in line["differences"].items():
            value = line["raw_metrics"][name]
            rows.append(
                [
                    *setting,
                    name,
                    number(value - change["value"]),
                    number(value),
                    number(change["value"]),
                    interval_text(change["ci95"]),
                ]
            )
        if line["reward_mean"] is not None:
            rows.append([*setting, "reward", "-", "-", number(line["reward_mean"]), interval_text(line["reward_ci95"])])
    show_table(["solver", "nfe", "units", "metric", "uniform", "candidate", "difference", "95% interval"], rows)
    if report["utility"] is None:
        print("\nThere is no utility without a calibration: pass --evidence or --calibration.")
    else:
        print(f"\nUtility {number(report['utility'])}; above 0, the candidate beats the uniform clock.")
    print(f"Results are in {report['output']}")

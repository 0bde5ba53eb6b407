"""`runner.measure`: one candidate's paired report, with the panel check, the utility and the summary."""

from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.digests import digest_json
from runner.genode.again import offer_collecting_again
from runner.genode.calibration import Calibration, calibrate, read_calibrations, read_evidence
from runner.genode.candidates import Candidate, from_clock, from_policy, import_policy
from runner.genode.cells import paired_cells
from runner.genode.configs import GivenConfig, ReportConfig
from runner.genode.evaluator import Evaluator
from runner.genode.files import write_json
from runner.genode.panel import check_coverage, check_panel
from runner.genode.rows import Row
from runner.genode.utility import summary, utility
from runner.options import Setup, refuse_unknown, take

PROTOCOL = "paired_terminal_utility_report"


def measure(
    config: GivenConfig,
    *,
    clock: str | Path | None = None,
    policy: Any = None,
    stochastic: bool = False,
    evidence: str | Path | None = None,
    calibration: str | Path | None = None,
    output: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measure a clock (a name or a file) or a policy (an object, a function or `FILE.py:NAME`). Returns the report.

    `evidence` gives the panel and the calibration. Without it the panel is the config's anchors, and without
    `calibration` as well there is no utility.
    """
    setup = take(Setup, options)
    refuse_unknown(options)
    candidate = _candidate(clock, policy, stochastic)
    with Evaluator(ReportConfig.read(config, output), setup) as evaluator:
        panel, calibrations = _terms(evaluator.anchors, evidence, calibration)
        items = evaluator.draw(candidate)
        evaluator.open()
        offer_collecting_again(evaluator, evaluator.config)
        rows = evaluator.evaluate(candidate, items)
    check_panel(rows, panel, candidate, evaluator.contexts, replicates := evaluator.replicates(candidate))
    cells, folder = paired_cells(rows), evaluator.output / candidate.checkpoint_id
    report = {
        "utility": None if calibrations is None else utility(cells, calibrations),
        "selection_protocol": PROTOCOL,
        "selection_checkpoint_id": candidate.checkpoint_id,
        "measurements_sha256": digest_json(rows),
        "selection_contexts": sorted({row["context_id"] for row in rows}),
        "selection_groups": sum(cell.row.is_anchor for cell in cells),
        "clock_replicates": replicates,
        "candidate_trajectories": sum(row["ensemble_size"] for row in rows if not row.is_anchor),
        "summary": summary(cells, calibrations),
        "reward_calibrations": {solver: fitted.model_dump() for solver, fitted in (calibrations or {}).items()},
        "output": str(folder),
    }
    write_json(folder / "report.json", report)
    return report


def _candidate(clock: str | Path | None, policy: Any, stochastic: bool) -> Candidate:
    if (clock is None) == (policy is None) or (stochastic and clock):
        raise InputError("A report needs one candidate.", "Pass --clock; or --policy, with --stochastic if it is.")
    if clock is not None:
        return from_clock(clock)
    return from_policy(import_policy(policy) if isinstance(policy, str) else policy, stochastic=stochastic)


def _terms(
    anchors: list[Row], evidence: str | Path | None, calibration: str | Path | None
) -> tuple[list[Row], dict[str, Calibration] | None]:
    """The panel and the calibrations, checked against the anchors before anything is measured."""
    panel, calibrations = anchors, read_calibrations(Path(calibration).expanduser()) if calibration else None
    if evidence:
        rows = read_evidence(Path(evidence).expanduser())
        panel = [row for row in rows if row.is_anchor and row["split"] == "validation"]
        check_coverage(anchors, panel, ("uniform",), 1)
        calibrations = calibrate(rows) if calibrations is None else calibrations
    if calibrations is not None:
        for anchor in anchors:
            if anchor["solver"] not in calibrations:
                raise InputError(
                    f"{anchor.label}: {calibration or evidence} has no calibration or training rows for its solver.",
                    "Give --calibration a file that has.",
                )
            calibrations[anchor["solver"]].check(anchor)
    return panel, calibrations

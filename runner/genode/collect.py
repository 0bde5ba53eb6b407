"""`runner.collect`: run a GenODE plan, or collect a report's anchors again, and leave all that a report needs."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from runner.contract.errors import InputError, IntegrityError
from runner.contract.files import write_whole
from runner.contract.measurements import Outcome
from runner.digests import digest_json
from runner.genode.again import offer_collecting_again
from runner.genode.bench import Trial
from runner.genode.collector import Collector
from runner.genode.configs import CollectorConfig, GivenConfig, ReportConfig
from runner.genode.evaluator import Anchored
from runner.genode.files import Context, Fields, checked, read_object, write_contexts, write_json
from runner.genode.identities import measurement_identity
from runner.genode.rows import Row, finite_digest
from runner.options import Setup, refuse_unknown, take
from runner.progress import say

ADDED_TO_A_PLAN = ("plan_sha256", "measurements_sha256", "complete_solves")
REPORT_FACTORY = "runner.evaluators:build_evaluator"


class Plan(Fields):
    protocol: Literal["complete-solve-collection"]
    state: Literal["planned", "complete"]
    plan_sha256: str
    requests: list[dict[str, Any]] = Field(min_length=1)


def collect(
    config: GivenConfig,
    *,
    plan: str | Path | None = None,
    again: bool = False,
    output: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measure a plan's requests, with a collector's config. Returns the counts, and the files written.

    With `again`, contexts and text bindings are computed and not compared. With `again` and no plan, `config` is a
    report's, and its anchors are measured anew.
    """
    setup = take(Setup, options)
    refuse_unknown(options)
    if plan:
        return _collect_plan(CollectorConfig.read(config, output), Path(plan).expanduser(), setup, again=again)
    if not again:
        raise InputError("There is nothing to collect.", "Pass --plan FILE, or --again with a report's config.")
    return _collect_anchors(ReportConfig.read(config, output), setup)


def _read_plan(path: Path, *, again: bool) -> dict[str, Any]:
    content = read_object(path)
    manifest: dict[str, Any] = content.get("collection_manifest", content)
    fields = checked(Plan, manifest, path)
    planned = {key: value for key, value in manifest.items() if key not in ADDED_TO_A_PLAN} | {"state": "planned"}
    if finite_digest(planned) != fields.plan_sha256:
        raise IntegrityError(f"{path}: the plan does not match its plan_sha256.", "Restore it, or plan again.")
    if fields.state == "complete" and not again:
        raise InputError(f"{path}: state is complete.", "Use its rows, or pass --again to measure them anew.")
    return manifest


def _collect_plan(config: CollectorConfig, plan: Path, setup: Setup, *, again: bool) -> dict[str, Any]:
    manifest = _read_plan(plan, again=again)
    with Collector(config, setup, trust_contexts=not again) as collector:
        accepted = [collector.accept(request) for request in manifest["requests"]]
        collector.open()
        offer_collecting_again(collector, config, "--plan", plan)
        trials = [trial for _, trial in accepted]
        outcomes = collector.run(trials)
    rows = _measured([row for row, _ in accepted], outcomes)
    written = _write_for_reports(collector, rows, trials, outcomes, {"clock_seed": 0})
    solves = sum(row["sample_count"] for row in rows)
    manifest |= {"state": "complete", "measurements_sha256": digest_json(rows), "complete_solves": solves}
    write_json(bundle := config.output / "collection.json", {"rows": rows, "collection_manifest": manifest})
    return written | {"evidence": str(bundle), "complete_solves": solves}


def _collect_anchors(config: ReportConfig, setup: Setup) -> dict[str, Any]:
    with Anchored(config, setup) as bench:
        pairs = enumerate(zip(bench.anchors, bench.cases, strict=True))
        trials = [Trial(bench.prepare(anchor, case, f"anchor-{index}")) for index, (anchor, case) in pairs]
        bench.open()
        outcomes = bench.run(trials)
    changes = [
        abs(value - anchor["metrics"][name])
        for anchor, outcome in zip(bench.anchors, outcomes, strict=True)
        for name, value in outcome.metrics.items()
    ]
    kept = config.model_dump(include={"clock_seed", "clock_replicates"})
    written = _write_for_reports(bench, _measured(bench.anchors, outcomes), trials, outcomes, kept)
    return written | {"largest_change": max(changes)}


def _measured(rows: list[Row], outcomes: list[Outcome]) -> list[Row]:
    return [row.measured(outcome) for row, outcome in zip(rows, outcomes, strict=True)]


def _write_for_reports(
    bench: Anchored | Collector, rows: list[Row], trials: list[Trial], outcomes: list[Outcome], settings: dict[str, Any]
) -> dict[str, Any]:
    config = bench.config
    contexts: dict[str, Context] = {}
    for row, outcome in zip(rows, outcomes, strict=True):
        context = np.array(outcome.context, np.float32)
        if not np.array_equal(contexts.setdefault(row["context_id"], context), context):
            raise IntegrityError(
                f"{row.label}: its context_id has another context in an earlier row.",
                "Rows of one context_id must have one example, and the model must not be random.",
            )
    held_out = [(row, trial) for row, trial in zip(rows, trials, strict=True) if row["split"] == "validation"]
    names = {"rows": "selection.jsonl", "contexts": "contexts.npz", "cases": "cases.json"}
    paths = {key: config.output / name for key, name in names.items()}
    write_whole(paths["rows"], "".join(json.dumps(row) + "\n" for row, _ in held_out))
    write_contexts(paths["contexts"], contexts)
    write_json(paths["cases"], {measurement_identity(row): trial.measurement.case for row, trial in held_out})
    if bench.runtime.renewed_config:
        paths["runtime"] = config.output / "runtime.json"
        write_json(paths["runtime"], bench.runtime.renewed_config)
        say(f"The scorers here are not those that {config.runtime} pins. {paths['runtime']} pins these.")
    report = ReportConfig.read(
        config.model_dump(include={"runtime", "python"}) | paths | settings, config.output / "report"
    )
    wrapper = {"factory": REPORT_FACTORY, "config": report.model_dump(mode="json", exclude_none=True)}
    write_json(path := config.output / "measure.json", wrapper)
    return {"rows": len(rows), "output": str(config.output), "report_config": str(path)}

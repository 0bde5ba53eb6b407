"""More metrics for a finished result, measured under its protocol and merged into its folder."""

import json
import shutil
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from runner.catalog import builtin_catalog, load_task, task_names
from runner.catalog.models import Task
from runner.contract.errors import InputError, IntegrityError, some_of
from runner.contract.samples import Sample, read_samples
from runner.contract.stages import Side
from runner.digests import digest_json
from runner.options import Scoring, Setup, Spreading, flag_name
from runner.progress import say
from runner.report import REPORT_NAME, add_report
from runner.results import Evaluation
from runner.results.folder import RunFolder, differences
from runner.results.record import Record, read_record
from runner.scoring.scorer import AnySet, Scorer
from runner.scoring.selection import Selection, parse_metrics
from runner.scoring.summary import described, summarise
from runner.session import Session
from runner.sets import open_set
from runner.sets.matching import with_prompts
from runner.sets.model import ImageSet
from runner.sets.runs import METRICS_NAME, PLAN_NAME, ROWS_NAME, list_own_reference, read_rows
from runner.store import Store

REPLACED = (METRICS_NAME, ROWS_NAME, REPORT_NAME)


def add_metrics(
    generated: str | Path,
    reference: str | Path | None,
    prompts: str | Path | None,
    output: str | Path | None,
    save_stats: str | Path | None,
    setup: Setup,
    spreading: Spreading,
    scoring: Scoring,
) -> Evaluation:
    """The result is in `output`; or in `generated` itself, for a run that kept its images."""
    folder = Path(output or generated).expanduser()
    if save_stats:
        raise InputError("--add saves no statistics.", "Run --save-stats apart.")
    if not (folder / PLAN_NAME).is_file():
        raise InputError(f"{folder} holds no result to add to.", "Give a run folder, or name the result with --output.")
    if not scoring.metrics:
        raise InputError("--add needs --metrics.", "Name the metrics to add; `runner metrics` lists them.")
    plan, target = _plan_of(folder), RunFolder(folder)
    read_record(folder)  # Claiming an unfinished run would write to it.
    with closing(Store()) as store, target.claim(plan):
        record, session = read_record(folder), Session(store, setup, spreading=spreading)
        task = load_task(record.evaluation.task) if record.evaluation.task in task_names() else None
        scorer = _scorer_for(record.evaluation, task, session, _inherited(scoring, plan["scoring"]))
        ours = _same_images(record, scorer.with_rasters_prepared(open_set(store, Path(generated))))
        ours = _with_recorded_prompts(ours, record, Path(prompts).expanduser() if prompts else None, scorer)
        theirs = _reference_for(record, Path(reference) if reference else None, scorer)
        scorer.check(ours, theirs, both_ways=False)
        scorer.check_gpu_memory()
        session.provide(scorer.selection.asset_names, [scorer.environment])
        if not _narrow_to_new(scorer, record):
            return record.evaluation
        stage = next(place for n in count(1) if not (place := target.stage(f"add-{n}")).exists())
        curve = {
            "curve_at": [point.count for point in record.evaluation.curve[:-1]],
            "curve_in_order": bool(task and task.dataset),
        }
        # Blank images were judged when the result was made.
        added, rows = summarise(scorer, scorer.measure(ours, theirs, stage, max_blank=1, **curve), ours, theirs)
        (stage / "before").mkdir()
        for name in REPLACED:
            if (folder / name).exists():
                shutil.copy2(folder / name, stage / "before")
        target.finish(_merged(record.evaluation, added), _merged_rows(read_rows(folder), rows))
        (folder / REPORT_NAME).unlink(missing_ok=True)
        add_report(folder)
        return target.result()


def _plan_of(folder: Path) -> dict[str, Any]:
    try:
        plan = json.loads((folder / PLAN_NAME).read_bytes())
        plan["scoring"]["decoding"]["generated"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder} is no result of scored images.", "Run its task with all the --metrics.") from None
    return dict(plan)


def _inherited(scoring: Scoring, planned: dict[str, Any]) -> Scoring:
    """The result's own settings, so that it keeps one protocol."""
    decoding = planned["decoding"]["generated"]
    stretch = decoding.get("stretch")
    theirs = {
        "fid_protocol": planned["fid_protocol"],
        "curve_at": planned["curve_at"],
        "decode": decoding["rule"],
        "stretch": ":".join(map(str, stretch)) if isinstance(stretch, list) else stretch,
        "bands": ",".join(map(str, decoding.get("bands", ()))) or None,
    }
    settled = replace(scoring, **theirs)
    asked = Selection({}, scoring).decoding.model_dump()
    kept = Selection({}, settled).decoding.model_dump()
    for name, value in theirs.items():
        is_same = asked[name] == kept[name] if name in asked else getattr(scoring, name) == value
        if not is_same and getattr(scoring, name) != getattr(Scoring(), name):
            raise IntegrityError(
                f"The result was measured with {flag_name(name)} {value or 'not set'}, and added metrics follow it.",
                f"Leave out {flag_name(name)}, or score into a new --output without --add.",
            )
    return replace(settled, precision="exact") if planned["precision"] == "exact" else settled


def _scorer_for(evaluation: Evaluation, task: Task | None, session: Session, scoring: Scoring) -> Scorer:
    """A name means what it does in the result, or else in its task."""
    known = {name: m.definition for name, m in evaluation.metrics.items() if m.definition in builtin_catalog().metrics}
    definitions = parse_metrics(scoring.metrics, (task.metrics if task else {}) | known)
    recorded = evaluation.protocol["decoding"].get("reference", {"jpeg_quality": task and task.reference_jpeg_quality})
    for_reference = {name: recorded.get(name) for name in ("jpeg_quality", "fit")}
    return Scorer(session, Selection(definitions, scoring), **for_reference)


def _with_recorded_prompts(ours: ImageSet, record: Record, prompts: Path | None, scorer: Scorer) -> ImageSet:
    """The result's rows say which samples belong together, and what their prompts were."""
    rows = {row["id"]: row for row in read_rows(record.path)}
    samples = [_as_recorded(sample, rows[sample.id]) for sample in ours.samples]
    if any(sample.prompt for sample in samples):
        if prompts:
            raise InputError(f"{record.path} has its prompts already.", "Leave out --prompts.")
    elif prompts or scorer.selection.needs_prompts:
        matched = with_prompts(ours, prompts).samples
        samples = [replace(sample, prompt=other.prompt) for sample, other in zip(samples, matched, strict=True)]
    return replace(ours, samples=samples)


def _as_recorded(sample: Sample, row: dict[str, Any]) -> Sample:
    fields: dict[str, Any] = {name: row.get(name) for name in ("prompt", "seed", "metadata", "group")}
    return replace(sample, repeat=row.get("repeat", 0), **fields)


def _same_images(record: Record, given: AnySet) -> ImageSet:
    subject = record.evaluation.subject
    recorded = subject.get("images", subject).get("digest")
    if isinstance(given, ImageSet):
        ours = given if given.digest == recorded else _part_that_was_used(given, record, "generated")
        if ours.digest == recorded and [sample.id for sample in ours.samples] == record.ids:
            return ours
    raise IntegrityError(
        f"{given.path} does not hold the images that {record.path} was measured on.",
        "Restore them, or score into a new --output without --add.",
    )


def _reference_for(record: Record, given: Path | None, scorer: Scorer) -> AnySet | None:
    store, recorded = scorer.session.store, record.evaluation.protocol.get("reference")
    if not scorer.selection.needs_reference:
        return None
    if record.has_own_reference:
        if given:
            raise InputError(f"{record.path} generated its own reference.", f"Leave out {given}.")
        return list_own_reference(store, record.path)
    if given is None:
        return None
    theirs = scorer.with_rasters_prepared(open_set(store, given))
    if recorded and described(theirs) != recorded and isinstance(theirs, ImageSet):
        theirs = _part_that_was_used(theirs, record, "reference")
    if recorded and described(theirs) != recorded:
        raise IntegrityError(
            f"{given} is not the reference that {record.path} was measured against.",
            "Give that one, or score into a new --output without --add.",
        )
    return theirs


def _part_that_was_used(whole: ImageSet, record: Record, side: Side) -> ImageSet:
    """A task may take only the images that belong to its prompts, and gives them the prompts' ids."""
    listing = RunFolder(record.path).stage("score") / f"{side}.jsonl"
    contents = {sample.content.digest: sample.content for sample in whole.samples if sample.content}
    used = [s for s in read_samples(listing) if s.content and s.content.digest in contents] if listing.exists() else []
    return replace(whole, samples=[replace(s, content=s.content and contents[s.content.digest]) for s in used])


def _narrow_to_new(scorer: Scorer, record: Record) -> bool:
    """Leave out the metrics that the result has. Says whether any are left."""
    wanted, recorded = scorer.protocol()["metrics"], record.evaluation.protocol["metrics"]
    for name in [name for name in wanted if name in recorded]:
        known = {key: recorded[name].get(key) for key in wanted[name]}
        if changed := [field for field, _, _ in differences(known, wanted[name])]:
            raise IntegrityError(
                f"{record.path} has {name} already, measured with another {some_of(changed)}.",
                "Nothing is replaced: score into a new --output without --add, or give the metric another name.",
            )
        say(f"{record.path} has {name} already.")
        del scorer.selection.metrics[name]
    return bool(scorer.selection.metrics)


def _merged(old: Evaluation, new: Evaluation) -> Evaluation:
    """The protocol becomes that of a run which had all these metrics from the start."""
    merged = old.model_copy(deep=True)
    protocol, counts = merged.protocol, merged.counts
    protocol["metrics"] |= new.protocol["metrics"]
    for part in ("decoding", "samples"):
        protocol[part] = new.protocol[part] | protocol[part]
    if not protocol["reference"] and new.protocol["reference"]:
        protocol["reference"], counts.reference = new.protocol["reference"], new.counts.reference
        counts.dropped += [drop for drop in new.counts.dropped if drop.set == "reference"]
    merged.protocol_hash = digest_json(protocol)
    merged.metrics |= new.metrics
    counts.truncated_prompts |= new.counts.truncated_prompts
    for category, estimates in new.categories.items():
        merged.categories.setdefault(category, {}).update(estimates)
    points = {point.count: point.metrics for point in new.curve}
    for point in merged.curve:
        point.metrics |= points.get(point.count, {})
    merged.warnings = list(dict.fromkeys(old.warnings + new.warnings))
    ran = {key: new.provenance[key] for key in ("runner", "backend", "device")} | new.provenance["stages"]["score"]
    merged.provenance["assets"] = new.provenance["assets"] | old.provenance["assets"]
    merged.provenance.setdefault("added", {})[",".join(new.metrics)] = ran
    if ran["device"] != old.provenance["device"]:
        merged.warnings.append(f"{', '.join(new.metrics)} ran on {ran['device']}, and not on the run's device.")
    return merged


def _merged_rows(old: list[dict[str, Any]], new: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    added = {row["id"]: row for row in new}
    return [row | added[row["id"]] for row in old]

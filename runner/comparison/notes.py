"""What does not stop a comparison, but what its reader must know."""

from collections.abc import Iterator, Mapping
from typing import Any

from runner.comparison.gap import Gap
from runner.comparison.protocols import protocol_differences
from runner.contract.errors import some_of
from runner.results import Evaluation
from runner.results.folder import differences
from runner.results.record import Record
from runner.text import setting_text, signed


def conditions(evaluation: Evaluation, *keys: str) -> dict[str, Any]:
    """The device, and these facts of each stage."""
    stages = evaluation.provenance.get("stages", {})
    return {"device": evaluation.provenance.get("device")} | {
        name: {key: stage.get(key) for key in keys} for name, stage in stages.items()
    }


def notes_on(base: Record, other: Record, gaps: Mapping[str, Gap]) -> Iterator[str]:
    ours, theirs, both = base.evaluation, other.evaluation, f"{base.label} and {other.label}"
    changed = [name for name, _, _ in protocol_differences(base, other)]
    old, new = [
        conditions(evaluation, "lock", "versions", "precision", "compiled")
        | {key: evaluation.provenance.get(key) for key in ("backend", "runner")}
        for evaluation in (ours, theirs)
    ]
    if found := [f"{name} ({setting_text(a)} and {setting_text(b)})" for name, a, b in differences(old, new)]:
        yield f"{both} ran under different conditions: {some_of(found, 12)}."
    if ours.task != theirs.task:
        yield f"{both} are of different tasks: {ours.task} and {theirs.task}."
    is_other_model = model_digests(ours) != model_digests(theirs)
    if "images" in ours.subject and ours.subject["images"] == theirs.subject.get("images"):
        if is_other_model:
            yield f"{both} are different models, but gave identical images. Check that the weights were applied."
        elif changed:
            yield f"{both} have different settings, but gave identical images. Check that the model reads them."
    if base.has_own_reference and (is_other_model or "samples.seed" in changed):
        yield f"{both} each generated their own reference, whose noise is not in the intervals of KID or FID."
    if measuring := [name for name in changed if not name.startswith(("sampler", "samples.seed"))]:
        yield f"{both} were not measured alike, which moves the numbers by itself: {some_of(measuring)}."
    if one_sided := sorted(ours.metrics.keys() ^ theirs.metrics.keys()):
        yield f"Only one of {both} has {', '.join(one_sided)}."
    for record in (base, other):
        if dropped := [drop.id for drop in record.evaluation.counts.dropped]:
            yield f"{record.label} left out samples, which may have been its worst: {some_of(dropped, 4)}."
    for name, gap in gaps.items():
        if gap.extrapolated is not None:
            yield f"{other.label}: extrapolated to unlimited samples, {name} differs by {signed(gap.extrapolated)}."
        elif gap.is_biased:
            yield f"{name} needs over twice as many samples as feature dimensions to tell a difference from its bias."


def model_digests(evaluation: Evaluation) -> dict[str, Any]:
    return {
        role: asset.get("digest")
        for role, asset in evaluation.subject.items()
        if role != "images" and isinstance(asset, dict)
    }

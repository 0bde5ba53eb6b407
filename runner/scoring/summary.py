"""From the score stage's outputs to the result: intervals, counts, warnings and a row for each sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from runner.contract.errors import some_of
from runner.contract.samples import Sample
from runner.contract.stages import Measured, ScoreOutputs
from runner.digests import digest_json
from runner.results import Counts, CurvePoint, DroppedSample, Estimate, Evaluation, Metric
from runner.scoring.intervals import interval
from runner.scoring.scorer import AnySet, Scored, Scorer
from runner.sets.model import ImageSet, Statistics

# A dropped sample or two does not make a customary count too small.
NEARLY = 0.99


def summarise(
    scorer: Scorer, scored: Scored, ours: AnySet, theirs: AnySet | None
) -> tuple[Evaluation, Iterator[dict[str, Any]]]:
    selection, outputs = scorer.selection, scored.outputs
    samples = ours.samples if isinstance(ours, ImageSet) else []
    theirs = theirs if selection.needs_reference else None
    counts = _counts(scorer, outputs, ours, theirs)
    protocol: dict[str, Any] = scorer.protocol() | {
        "samples": {"count": ours.count},
        "reference": theirs and described(theirs),
    }
    if selection.needs_prompts:
        protocol["samples"]["prompts"] = digest_json([(sample.id, sample.prompt) for sample in samples])
    for name, measured in outputs.metrics.items():
        protocol["metrics"][name] |= measured.resolved
    metrics = {name: _metric(scorer, name, measured, samples, counts) for name, measured in outputs.metrics.items()}
    curve = [CurvePoint(count=count, metrics=values) for count, values in sorted(outputs.curve.items())]
    if scorer.options.curve_at and (whole := ours.count_for(pooled=False)):
        curve.append(CurvePoint(count=whole, metrics={name: metric.value for name, metric in metrics.items()}))
    evaluation = Evaluation(
        task="score",
        protocol=protocol,
        protocol_hash=digest_json(protocol),
        subject=described(ours),
        provenance={
            "runner": metadata.version("runner"),
            "backend": scorer.session.backend.name,
            "device": scorer.session.hardware.name,
            "assets": {name: asset.describe() for name, asset in scorer.assets.items()},
            "stages": {"score": scored.provenance},
        },
        counts=counts,
        metrics=metrics,
        categories=_categories(outputs, samples),
        curve=curve,
        warnings=[*_warnings(scorer, metrics, counts), *_foreign_statistics(ours, theirs)],
    )
    return evaluation, _rows(outputs, samples)


def described(found: AnySet) -> dict[str, Any]:
    """Our statistics stand for the set that they were made from, so both give one protocol."""
    if isinstance(found, Statistics) and not found.header:
        return {"digest": found.digest, "count": found.count, "protocol": "unknown"}
    return {"digest": found.header["set"] if isinstance(found, Statistics) and found.header else found.digest}


def _counts(scorer: Scorer, outputs: ScoreOutputs, ours: AnySet, theirs: AnySet | None) -> Counts:
    sides = outputs.sides
    prepared = [side.prepared for side in (ours, theirs) if isinstance(side, ImageSet)]
    truncated = {
        name: max(outputs.truncated.get(extractor, 0) for extractor in scorer.selection.metrics[name].extractors)
        for name in scorer.selection.needs_prompts
    }
    return Counts(
        requested=ours.count,
        scored=sides["generated"].count if isinstance(ours, ImageSet) else ours.count,
        reference=sides["reference"].count if isinstance(theirs, ImageSet) else theirs and theirs.count,
        dropped=[DroppedSample(id=d.id, reason=d.reason, set=side) for side in sides for d in sides[side].dropped],
        blank=sides["generated"].blank,
        skipped_files=sum(side.skipped for side in (ours, theirs) if isinstance(side, ImageSet)),
        truncated_prompts=truncated,
        converted=sum(map(Counter, [report.converted for report in sides.values()] + prepared), Counter()),
    )


def _metric(scorer: Scorer, name: str, measured: Measured, samples: list[Sample], counts: Counts) -> Metric:
    entry, count, ci95 = scorer.selection.metrics[name], counts.scored, None
    if measured.per_sample:
        groups = [sample.cluster for sample in samples]
        ci95 = interval(
            measured.value, measured.per_sample, groups, measured.extra_variance, skewed=measured.is_influence
        )
        count = len(samples) - measured.per_sample.count(None)
    if count and samples and not entry.pooled:
        count = round(count / (1 + max(sample.repeat for sample in samples)))
    sizes = [size for size in (count, counts.reference if entry.reference else None) if size]
    return Metric(
        value=measured.value,
        ci95=ci95,
        definition=scorer.selection.definitions[name],
        summary=entry.summary,
        direction=entry.direction,
        count=count,
        comparable=all(size >= entry.customary * NEARLY for size in sizes),
        extra_variance=measured.extra_variance,
        details=measured.details,
    )


def _categories(outputs: ScoreOutputs, samples: list[Sample]) -> dict[str, dict[str, Estimate]]:
    members = defaultdict(list)
    for index, sample in enumerate(samples if outputs.categories else ()):
        members[sample.category].append(index)

    def estimate(category: str, name: str, value: float) -> Estimate:
        measured, indices = outputs.metrics[name], members[category]
        if measured.is_influence or not measured.per_sample:
            return Estimate(value=value)
        scores = [measured.per_sample[index] for index in indices]
        return Estimate(value=value, ci95=interval(value, scores, [samples[index].cluster for index in indices]))

    return {
        category: {name: estimate(category, name, value) for name, value in values.items()}
        for category, values in outputs.categories.items()
    }


def _rows(outputs: ScoreOutputs, samples: list[Sample]) -> Iterator[dict[str, Any]]:
    columns = {
        f"{name}_influence" if measured.is_influence else name: measured.per_sample
        for name, measured in outputs.metrics.items()
        if measured.per_sample
    }
    for index, sample in enumerate(samples):
        row: dict[str, Any] = {"id": sample.id, "seed": sample.seed, "prompt": sample.prompt}
        row |= {"group": sample.group, "repeat": sample.repeat} if sample.group else {}
        row |= {"metadata": sample.metadata} if sample.metadata else {}
        yield row | {name: values[index] for name, values in columns.items()}


def _warnings(scorer: Scorer, metrics: dict[str, Metric], counts: Counts) -> Iterator[str]:
    for name, metric in metrics.items():
        if not metric.comparable:
            customary = scorer.selection.metrics[name].customary
            yield f"{name}: too few samples to quote. Published values use {customary:,} or more in each set."
    for name, asset in scorer.assets.items():
        if asset.standing == "supplied" and name not in scorer.selection.sources:
            yield f"The asset {name} was supplied and is not known to be the published one."
    if counts.dropped:
        yield f"Left out: {some_of([f'{drop.id} ({drop.reason})' for drop in counts.dropped], 4)}."
    if counts.blank:
        yield f"These images are a single colour: {some_of(counts.blank)}."
    for name, count in counts.truncated_prompts.items():
        if count:
            yield f"{name} read only the start of {count:,} long prompts."


def _foreign_statistics(*sides: AnySet | None) -> Iterator[str]:
    for side in sides:
        if isinstance(side, Statistics) and not side.header:
            yield (
                f"{side.path.name} is of unknown protocol. The value is right only if it was made with the "
                "same --fid-protocol (`clean` for clean-fid's files) and weights."
            )

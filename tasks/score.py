"""The score stage: rows from the extractors, then each metric's arithmetic."""

import json
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.contract.errors import InputError
from runner.contract.files import atomic
from runner.contract.stages import STATISTICS_NAME, Measure, Measured, ScoreOutputs, ScoreSettings, Side
from runner.digests import digest_bytes, digest_json
from tasks.device import open_device
from tasks.extraction.batching import PRECISIONS
from tasks.extraction.one_pass import OnePass
from tasks.metrics import Evidence, Features
from tasks.stage import Cache, Stage

MAX_CATEGORIES = 100
CURVE_SEED = 0

Indices = NDArray[np.intp]


def run(stage: Stage) -> dict[str, Any]:
    settings = ScoreSettings.model_validate(stage.request.settings)
    extraction = OnePass.of(stage, settings)
    outputs = ScoreOutputs(sides=extraction.run())
    if settings.rehearsal:
        return outputs.model_dump()
    scores = Scores(stage, settings, extraction)
    if settings.save_statistics:
        scores.save_statistics(settings.save_statistics)
    scores.measure_all(outputs)
    for name, table in extraction.tables.items():
        if table.columns:
            rows = extraction.rows(name, "generated")
            outputs.precision[name] = PRECISIONS[table.columns["precision"].max()]
            if "prompt" in settings.extractors[name].reads:
                outputs.truncated[name] = int(table.columns["truncated"][rows].sum())
    return outputs.model_dump()


class Scores:
    def __init__(self, stage: Stage, settings: ScoreSettings, extraction: OnePass) -> None:
        self._stage, self._settings, self._extraction = stage, settings, extraction
        self._device = open_device(stage)
        self._samples = {side: [p.sample for p in pictures] for side, pictures in extraction.pictures.items()}
        self._rows = {(n, side): extraction.rows(n, side) for n in settings.extractors for side in self._samples}
        self._repeats = np.array([sample.repeat for sample in self._samples["generated"]], np.intp)
        self._references: dict[str, Features] = {}
        self._memos: dict[str, dict[Any, Any]] = defaultdict(dict)

    def measure_all(self, outputs: ScoreOutputs) -> None:
        everything = np.arange(len(self._samples["generated"]))
        categories = self._categories("generated")
        for done, (name, metric) in enumerate(self._settings.metrics.items()):
            self._stage.progress("Measuring", done, len(self._settings.metrics))
            if (measured := self._measure(metric, everything, detailed=True)) is None:
                raise InputError(
                    f"Fewer than {metric.minimum} readable images are left for {name}.", "Give more images."
                )
            outputs.metrics[name] = measured
            for count in self._settings.curve_at:
                if part := self._measure(metric, self._first(count), first=count * self._settings.curve_in_order):
                    outputs.curve.setdefault(count, {})[name] = part.value
            for category, members in categories.items():
                if part := self._measure(metric, members, category):
                    outputs.categories.setdefault(category, {})[name] = part.value

    def save_statistics(self, header: dict[str, Any]) -> None:
        """pytorch-fid reads `mu` and `sigma` and ignores the rest. `feats` is clean-fid's name."""
        header = dict(header)
        name, with_features = header.pop("extractor"), header.pop("with_features")
        features = self._features(name, "generated", self._readable([name], "generated"))
        assert features.rows is not None
        if len(features.rows) < 2:
            raise InputError("Statistics need at least two readable images.", "Give more images.")
        arrays = {"mu": features.mean.cpu().numpy(), "sigma": features.covariance.cpu().numpy()}
        arrays |= {"feats": features.rows} if with_features else {}
        with atomic(self._stage.folder / STATISTICS_NAME) as path, path.open("wb") as file:
            np.savez(file, runner=json.dumps(header | {"count": len(features.rows)}), **arrays)

    def _first(self, count: int) -> Indices:
        """The first samples of a fixed shuffle: a set sorted by class has no fair prefix."""
        _, prompt_of = np.unique([sample.pair_id for sample in self._samples["generated"]], return_inverse=True)
        if self._settings.curve_in_order:
            return np.arange(count * (self._repeats.max() + 1))
        rank = np.random.RandomState(CURVE_SEED).permutation(prompt_of.max() + 1)
        return np.flatnonzero(rank[prompt_of] < count)

    def _categories(self, side: Side) -> dict[str, Indices]:
        members = defaultdict(list)
        for index, sample in enumerate(self._samples[side]):
            if sample.category is not None:
                members[sample.category].append(index)
        return {name: np.array(found) for name, found in members.items()} if len(members) <= MAX_CATEGORIES else {}

    def _readable(self, extractors: list[str], side: Side, among: Indices | None = None) -> Indices:
        indices = np.arange(len(self._samples[side])) if among is None else among
        for name in extractors:
            indices = indices[self._extraction.tables[name].filled[self._rows[name, side][indices]]]
        return indices

    def _features(self, name: str, side: Side, indices: Indices, cache: Cache | None = None) -> Features:
        if side in self._settings.statistics:
            return Features.from_file(Path(self._settings.statistics[side]), self._device)
        rows, values = self._rows[name, side][indices], self._extraction.tables[name].columns.get("values")
        if values is None or not len(rows):
            return Features(np.zeros((0, 1), np.float32), self._device)
        is_slice = bool((np.diff(rows) == 1).all())
        return Features(values[rows[0] : rows[-1] + 1] if is_slice else values[rows], self._device, cache)

    def _reference(self, name: str, category: str | None, first: int) -> Features:
        """The whole reference, which is kept; or one category of it, or its first images."""
        if category is not None:
            among = self._categories("reference").get(category, np.zeros(0, np.intp))
        elif first:
            among = np.arange(min(first, len(self._samples["reference"])))
        else:
            if name not in self._references:
                whole = self._readable([name], "reference")
                self._references[name] = self._features(name, "reference", whole, self._stage.cache)
            return self._references[name]
        return self._features(name, "reference", self._readable([name], "reference", among))

    def _measure(
        self, metric: Measure, among: Indices, category: str | None = None, *, first: int = 0, detailed: bool = False
    ) -> Measured | None:
        """None where there are too few samples."""
        if category is not None and metric.compares_sets and "reference" in self._settings.statistics:
            return None
        reference = self._reference(metric.extractors[0], category, first) if metric.compares_sets else None
        if reference and reference.rows is not None and len(reference.rows) < metric.minimum:
            return None
        indices = self._readable(metric.extractors, "generated", among)
        repeats = self._repeats[indices]
        parts = [indices] if metric.pooled or not repeats.any() else [indices[repeats == r] for r in np.unique(repeats)]
        if min(map(len, parts)) < metric.minimum and "generated" not in self._settings.statistics:
            return None
        spec = self._settings.extractors[metric.extractors[0]]
        family = (metric.entry, metric.extractors)
        siblings = [
            other.options for other in self._settings.metrics.values() if (other.entry, other.extractors) == family
        ]
        results = []
        for part in parts:
            generated = [self._features(name, "generated", part) for name in metric.extractors]
            memo = self._memos[digest_json([family, category, first, digest_bytes(part.tobytes())])]
            evidence = Evidence(
                generated, reference, metric.options, detailed, self._stage, spec.assets, siblings, memo
            )
            results.append(import_module(metric.entry).measure(evidence))
        return _averaged(results, parts, len(self._repeats) if detailed else None)


def _averaged(results: list[Measured], parts: list[Indices], total: int | None) -> Measured:
    """The mean over the seeds, with each per-sample value back in its sample's place."""
    per_sample: list[float | None] | None = None
    if total and all(result.per_sample is not None for result in results):
        per_sample = [None] * total
        for result, part in zip(results, parts, strict=True):
            for index, value in zip(part.tolist(), result.per_sample or [], strict=True):
                per_sample[index] = value
    details = {
        key: None if None in (values := [r.details[key] for r in results]) else float(np.mean(np.array(values)))
        for key in results[0].details
    }
    return results[0].model_copy(
        update={
            "value": float(np.mean([result.value for result in results])),
            "per_sample": per_sample,
            "extra_variance": sum(result.extra_variance for result in results) / len(results),
            "details": details,
        }
    )

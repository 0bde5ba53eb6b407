"""Which metrics to measure, and what they need."""

import math
import re
from copy import copy
from pathlib import Path

from runner.catalog import builtin_catalog, is_metric_file, look_up
from runner.catalog.models import AssetSource, ExtractorEntry, MetricEntry
from runner.contract.errors import InputError, IntegrityError
from runner.contract.stages import Decoding, Extraction, Measure
from runner.options import Scoring
from runner.scoring.metric_files import read_metric_file, refuse_shared_module_names, reported_name
from runner.sets.model import ImageSet, Statistics

MAX_CURVE_POINTS = 100
STATISTICS_EXTRACTOR = "inception"
# How clean-fid names the statistics of its own resize: DATASET_clean_SPLIT_SIZE.npz.
CLEAN_FID_NAME = re.compile(r".+_clean_\w+_(\d+|na)(_kid)?\.npz")


def parse_metrics(text: str | None, aliases: dict[str, str] | None = None) -> dict[str, str]:
    """Reported name -> definition, which is a name in the catalog or a Python file. A task's own names come first."""
    known = {name: name for name in builtin_catalog().metrics} | (aliases or {})
    chosen: dict[str, str] = {}
    for part in map(str.strip, (text or "").split(",")):
        # A file's path may hold spaces; names may be separated by them.
        for word in [part] if is_metric_file(part) and Path(part).expanduser().is_file() else part.split():
            if is_metric_file(word):
                name, definition = reported_name(Path(word)), word
            else:
                name = word.lower().replace("-", "_")
                definition = look_up("metric", name, known)
            if chosen.setdefault(name, definition) != definition:
                raise InputError(f"Two of the --metrics are named {name}.", "Rename one of the files.")
    if text is not None and not chosen:
        raise InputError("--metrics is empty.", "Name at least one; `runner metrics` lists them.")
    return chosen


def default_metrics(
    ours: ImageSet | Statistics,
    theirs: ImageSet | Statistics | None,
    has_prompts: bool,
    saves_statistics: bool,
) -> dict[str, str]:
    names = ["fid"] if theirs or saves_statistics else []
    if isinstance(theirs, Statistics) and not theirs.has_moments:
        names = []
    if theirs and all(isinstance(side, ImageSet) or side.feature_count for side in (ours, theirs)):
        names.append("kid")
    if has_prompts:
        names.append("clip")
    return {name: name for name in names or ["is"]}


def check_foreign_protocol(file: Statistics, fid_protocol: str) -> None:
    """Another tool's file has no header, but its name may show that the chosen protocol would give a wrong number."""
    if not file.header and fid_protocol != "clean" and CLEAN_FID_NAME.fullmatch(file.path.name):
        raise IntegrityError(
            f"{file.path.name} is named as clean-fid's statistics, and here images are resized as in {fid_protocol}.",
            "Pass --fid-protocol clean. If another tool made the file, take `_clean_` out of its name.",
        )


class Selection:
    def __init__(self, definitions: dict[str, str], options: Scoring) -> None:
        catalog, self.options = builtin_catalog(), options
        files = {n: read_metric_file(n, Path(d).expanduser()) for n, d in definitions.items() if is_metric_file(d)}
        refuse_shared_module_names(files.values())
        # A protocol holds no paths.
        self.definitions = definitions | {name: file.path.name for name, file in files.items()}
        self.metrics: dict[str, MetricEntry] = {
            name: files[name].metric if name in files else catalog.metrics[d] for name, d in definitions.items()
        }
        self._extractors = catalog.extractors | {file.metric.extractors[0]: file.extractor for file in files.values()}
        # What users' metric files bring along.
        self.sources: dict[str, AssetSource] = {n: s for file in files.values() for n, s in file.sources.items()}
        self.dependencies = sorted({needed for file in files.values() for needed in file.dependencies})
        self.decoding = _decoding(options)
        self.curve_at(0)
        # Set where statistics are to be saved: whether each image's features go into the file.
        self.saves_features: bool | None = None

    def with_statistics(self) -> "Selection":
        changed = copy(self)
        changed.saves_features = any(metric.reference == "features" for metric in self.metrics.values())
        return changed

    def for_statistics(self) -> "Selection":
        """Without a reference, the metrics that need one only say what the saved file must serve."""
        changed = self.with_statistics()
        changed.metrics = {name: metric for name, metric in self.metrics.items() if not metric.reference}
        for name in self.metrics.keys() - changed.metrics.keys():
            if self.metrics[name].extractors != [STATISTICS_EXTRACTOR]:
                raise InputError(f"Statistics files hold Inception features, which {name} cannot use.", "Leave it out.")
        return changed

    @property
    def extractors(self) -> dict[str, ExtractorEntry]:
        names = [name for metric in self.metrics.values() for name in metric.extractors]
        names += [] if self.saves_features is None else [STATISTICS_EXTRACTOR]
        return {name: self._extractors[name] for name in names}

    @property
    def asset_names(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.extractors.values() for name in entry.assets.values()))

    def reading(self, kind: str) -> list[str]:
        """The metrics with an extractor that reads a `prompt` or a `pair`."""
        extractors = self.extractors
        return [n for n, m in self.metrics.items() if any(kind in extractors[e].reads for e in m.extractors)]

    @property
    def needs_prompts(self) -> list[str]:
        return self.reading("prompt")

    @property
    def needs_reference(self) -> list[str]:
        return [name for name, metric in self.metrics.items() if metric.reference or name in self.reading("pair")]

    def extraction(self, name: str) -> Extraction:
        entry = self.extractors[name]
        options = entry.options | ({"fid_protocol": self.options.fid_protocol} if entry.has_fid_protocol else {})
        return Extraction(entry=entry.entry, reads=entry.reads, assets=entry.assets, options=options)

    def measure(self, name: str) -> Measure:
        metric = self.metrics[name]
        shared = metric.model_dump(include={"entry", "extractors", "options", "pooled", "minimum"})
        return Measure(compares_sets=bool(metric.reference), **shared)

    def curve_at(self, total: int) -> list[int]:
        text = (self.options.curve_at or "").strip().lower()
        if text == "auto":
            return sorted({count for tenth in range(1, 10) if (count := total * tenth // 10) >= 2})
        try:
            counts = sorted({int(count) for count in text.split(",") if count.strip()})
            if len(counts) > MAX_CURVE_POINTS or any(count < 1 for count in counts):
                raise ValueError
        except ValueError:
            raise InputError(
                f"--curve-at {text[:60]!r} is not understood.",
                f"Give up to {MAX_CURVE_POINTS} counts, such as 1000,5000, or auto.",
            ) from None
        return [count for count in counts if count < total]


def _decoding(options: Scoring) -> Decoding:
    stretch: object = options.stretch
    try:
        if options.stretch and options.stretch != "percentile":
            low, high = stretch = tuple(map(float, options.stretch.split(":")))
            if not (low < high and math.isfinite(high - low)):
                raise ValueError
    except ValueError:
        raise InputError(f"--stretch {options.stretch!r} is not understood.", "Give percentile, or LOW:HIGH.") from None
    if options.bands and not re.fullmatch(r"[1-9]\d*((, *[1-9]\d*){2})?", options.bands):
        raise InputError(f"--bands {options.bands!r} is not understood.", "Give one band or three, such as 3,2,1.")
    if options.decode == "pillow" and (stretch or options.bands):
        raise InputError("--decode pillow neither stretches nor picks bands.", "Leave one of the options out.")
    bands = options.bands.split(",") if options.bands else None
    return Decoding.model_validate({"rule": options.decode, "stretch": stretch or None, "bands": bands})

"""The host's side of the score stage: what can be refused beforehand, the request, and the protocol."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from runner.assets import Asset
from runner.backends.environments import with_requirements
from runner.contract.errors import InputError, IntegrityError, ResourceError
from runner.contract.messages import Request
from runner.contract.samples import write_samples
from runner.contract.stages import Decoding, PrepareSettings, ScoreOutputs, ScoreSettings, Side, extraction_piece
from runner.execution.shards import shared_out
from runner.scoring.rasters import prepare
from runner.scoring.selection import STATISTICS_EXTRACTOR, Selection, check_foreign_protocol
from runner.session import Session, mounted
from runner.sets.matching import check_pairs
from runner.sets.model import ImageSet, Statistics
from runner.sets.prompts import check_prompts

AnySet = ImageSet | Statistics
INCEPTION_WIDTH = 2048


@dataclass(frozen=True)
class Scored:
    outputs: ScoreOutputs
    provenance: dict[str, Any]


class Scorer:
    def __init__(self, session: Session, selection: Selection, **for_reference: int | None) -> None:
        """`for_reference` holds what a protocol does to reference images only: fields of `Decoding`."""
        self.session, self.selection, self.options = session, selection, selection.options
        session.assets.known |= selection.sources
        self.environment = session.environment("scorer")
        if (needed := selection.dependencies) and session.backend.follows_lock(self.environment):
            self.environment = with_requirements(session.store, self.environment, needed, offline=session.setup.offline)
        self.decoding: dict[Side, Decoding] = {
            "generated": selection.decoding,
            "reference": selection.decoding.model_copy(update=for_reference),
        }

    @property
    def assets(self) -> dict[str, Asset]:
        return self.session.assets.require(self.selection.asset_names)

    def check(self, ours: AnySet, theirs: AnySet | None, *, both_ways: bool) -> None:
        """All that the listings can tell, before any model loads."""
        selection = self.selection
        if theirs is None and selection.needs_reference:
            raise InputError(
                f"{', '.join(selection.needs_reference)} needs a reference set.",
                "Give one, or choose other --metrics.",
            )
        if isinstance(ours, Statistics) and selection.saves_features is not None:
            raise InputError(f"{ours.path} is a statistics file already.", "Give --save-stats a set of images.")
        for name, metric in selection.metrics.items():
            for side in (ours, theirs) if theirs and name in selection.needs_reference else (ours,):
                if isinstance(side, Statistics):
                    self._check_serves(side, name)
                least = metric.minimum if side is ours or metric.reference else 1
                if (count := side.count_for(pooled=metric.pooled or side is not ours)) is not None and count < least:
                    raise InputError(
                        f"{name} needs at least {least} images, and {side.path} has {count}.",
                        "Give more, or choose other --metrics.",
                    )
        if isinstance(ours, ImageSet):
            if selection.needs_prompts:
                check_prompts(ours.samples)
            if isinstance(theirs, ImageSet) and (paired := selection.reading("pair")):
                check_pairs(ours.samples, theirs, paired, both_ways=both_ways)

    def _check_serves(self, file: Statistics, name: str) -> None:
        check_foreign_protocol(file, self.options.fid_protocol)
        metric = self.selection.metrics[name]
        if not metric.reference or metric.extractors != [STATISTICS_EXTRACTOR]:
            raise InputError(f"{name} needs images, and {file.path} holds Inception statistics.", "Give the images.")
        if metric.reference == "features" and not file.feature_count:
            raise InputError(
                f"{name} needs per-image features, and {file.path} holds only a mean and covariance.",
                f"Give the images, or save their statistics with `--save-stats FILE --metrics {name}`.",
            )
        if file.dimensions != INCEPTION_WIDTH:
            raise InputError(
                f"{file.path} has {file.dimensions} features, not Inception's {INCEPTION_WIDTH}.",
                "Give the images, or statistics of the final pooled layer.",
            )

    def check_statistics(self, side: Side, file: AnySet | None) -> None:
        """Our own files say how they were made. Those of another protocol would give a wrong number."""
        if isinstance(file, Statistics) and file.header:
            for key, ours in self._statistics_protocol(side).items():
                if file.header[key] != ours:
                    raise IntegrityError(
                        f"{file.path} was made under another protocol: its {key} is {file.header[key]}, "
                        f"and here it is {ours}.",
                        "Use the same --fid-protocol, --decode and weights, or give the images.",
                    )

    def with_rasters_prepared(self, found: AnySet) -> AnySet:
        """With --stretch or --bands, TIFF files go through the geo environment first."""
        decoding = self.selection.decoding
        if isinstance(found, Statistics) or not (decoding.stretch or decoding.bands):
            return found
        return prepare(self.session, found, PrepareSettings(decoding=decoding, workers=self.options.workers))

    def fit_reference_to(self, size: int | None) -> None:
        """A protocol that crops references to the generated size learns it only once the model has loaded."""
        if size and self.decoding["reference"].fit:
            self.decoding["reference"].fit = size

    def check_gpu_memory(self) -> None:
        """All scorers are loaded together, since one decode feeds them."""
        have, need = self.session.hardware.memory, self.gpu_bytes
        if have and need > have:
            smaller = [f"{m.smaller} instead of {n}" for n, m in self.selection.metrics.items() if m.smaller]
            raise ResourceError(
                f"The scorers need about {need / 1e9:.0f} GB of GPU memory, and {self.session.hardware.name} "
                f"has {have / 1e9:.0f} GB.",
                f"Choose {', '.join(smaller) or 'fewer'} in --metrics, or pass --device cpu.",
            )

    @property
    def gpu_bytes(self) -> float:
        return 1e9 * sum(entry.gpu_gigabytes for entry in self.selection.extractors.values())

    def protocol(self) -> dict[str, Any]:
        """Each metric's definition and weights. The sets are added by the caller."""
        assets, selection = self.assets, self.selection
        metrics = {}
        for name, metric in selection.metrics.items():
            metrics[name] = {"definition": selection.definitions[name], **metric.options, "weights": {}}
            for extraction in map(selection.extraction, metric.extractors):
                metrics[name] |= extraction.options
                metrics[name]["weights"] |= {asset: assets[asset].digest for asset in extraction.assets.values()}
        sides = [side for side in self.decoding if side == "generated" or selection.needs_reference]
        decoding = {side: self.decoding[side].model_dump(mode="json", exclude_none=True) for side in sides}
        return {"metrics": metrics, "decoding": decoding}

    def plan(self) -> dict[str, Any]:
        return {
            **self.protocol(),
            **self.session.conditions(self.environment),
            "assets": {name: asset.describe() for name, asset in self.assets.items()},
            "precision": self.options.precision,
            "curve_at": self.options.curve_at,
            "batch_size": self.options.batch_size,
            "statistics": self.selection.saves_features,
            "fid_protocol": self.options.fid_protocol,
        }

    def measure(self, ours: AnySet, theirs: AnySet | None, folder: Path, **settings: Any) -> Scored:
        if self.selection.saves_features is not None:
            header = {"format": 1, "set": ours.digest, **self._statistics_protocol("generated")}
            extras = {"extractor": STATISTICS_EXTRACTOR, "with_features": self.selection.saves_features}
            settings["save_statistics"] = header | extras
        curve_at = self.selection.curve_at(ours.count_for(pooled=False) or 0) if isinstance(ours, ImageSet) else []
        return self._ask({"generated": ours, "reference": theirs}, folder, **({"curve_at": curve_at} | settings))

    def rehearse(self, theirs: AnySet | None, folder: Path, size: int | None) -> None:
        """Load every scorer and read the reference before generating, unless that is known to work."""
        self.check_statistics("reference", theirs)
        reads_images = isinstance(theirs, ImageSet) and self.selection.needs_reference
        if not reads_images and all(asset.standing == "pinned" for asset in self.assets.values()):
            return
        passed = self.session.cached(
            "rehearsals", [self.plan(), theirs and theirs.digest, size, self.options.max_dropped]
        )
        if not passed.exists():
            self._ask({"reference": theirs}, folder, rehearsal=True, generated_size=size)
            passed.touch()

    def _statistics_protocol(self, side: Side) -> dict[str, Any]:
        weights = self.selection.extractors[STATISTICS_EXTRACTOR].assets["weights"]
        return {
            "fid_protocol": self.options.fid_protocol,
            "weights": self.assets[weights].digest,
            "decoding": self.decoding[side].model_dump(include={"rule", "jpeg_quality", "fit"}),
        }

    def _ask(self, sets: dict[Side, AnySet | None], folder: Path, **settings: Any) -> Scored:
        started, selection = time.monotonic(), self.selection
        inputs: dict[str, Path] = {}
        lists: dict[str, str] = {}
        images = 0
        statistics: dict[Side, str] = {}
        for side, found in sets.items():
            if found is None or (side == "reference" and not selection.needs_reference):
                continue
            if isinstance(found, Statistics):
                self.check_statistics(side, found)
                statistics[side] = f"inputs/{side}.npz"
                inputs[statistics[side]] = found.path
            else:
                write_samples(folder / f"{side}.jsonl", found.as_mounted(side))
                lists[side] = f"output/{side}.jsonl"
                inputs |= found.mounts(side)
                images += found.count
        shared = {
            n: getattr(self.options, n) for n in ("precision", "batch_size", "workers", "max_dropped", "max_blank")
        }
        request = Request(
            entry="tasks.score",
            device=self.session.hardware.kind,
            assets=mounted(self.assets),
            samples=lists,
            settings=ScoreSettings(
                extractors={name: selection.extraction(name) for name in selection.extractors},
                metrics={name: selection.measure(name) for name in selection.metrics},
                decoding=self.decoding,
                statistics=statistics,
                **(shared | settings),
            ).model_dump(mode="json"),
        )
        execute = partial(self.session.execute, self.environment, folder, self.assets, inputs=inputs)
        # The shards fill the cache, from which a last process measures.
        piece = extraction_piece(self.options.batch_size, request.device)
        if len(shards := self.session.shards(-(-images // piece))) > 1:
            execute(shared_out(request.model_copy(update={"entry": "tasks.extract"}), shards))
        result = execute({"": {"": request}})[""].result
        outputs = ScoreOutputs.model_validate(result.outputs)
        provenance = self.session.provenance(self.environment, result, time.monotonic() - started)
        return Scored(outputs, provenance | {"precision": outputs.precision, "shards": len(shards)})

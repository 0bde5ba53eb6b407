"""The pass over both sets. Each image is decoded at most once, and only if some row of it is not cached."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import tee
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from runner.contract.errors import InputError, IntegrityError, some_of
from runner.contract.samples import Sample
from runner.contract.stages import Dropped, ScoreSettings, Side, SideReport, extraction_piece
from runner.digests import digest_json
from tasks.data.loading import Decoded, Job, Loader, available_cores
from tasks.data.views import View
from tasks.extraction.tables import KEY_BYTES, Table
from tasks.stage import Stage

if TYPE_CHECKING:
    from tasks.extraction.batching import Feeder

# One bit each, in what is remembered of an image.
FACTS = (
    *("blank", "grey", "palette", "cmyk", "alpha", "first_frame"),
    *("exif_orientation", "16_bit", "stretch", "bands", "other"),
)


class Picture(NamedTuple):
    side: Side
    sample: Sample
    key: bytes


class Need(NamedTuple):
    """One row of one extractor."""

    extractor: str
    key: bytes
    pictures: tuple[Picture, ...]
    sample: Sample


class Unit(NamedTuple):
    """The rows that share a decode: those of a generated image and its pair, or of one reference image."""

    piece: int
    needs: list[Need]
    # To be decoded, even if no row needs it.
    unseen: list[Picture]


Views = dict[bytes, tuple[Picture, list[View]]]


class OnePass:
    def __init__(self, stage: Stage, settings: ScoreSettings, samples: dict[Side, list[Sample]]) -> None:
        self._stage, self._settings = stage, settings
        self.pictures = {side: self._pictures(side, listed) for side, listed in samples.items()}
        self._partner = {picture.sample.id: index for index, picture in enumerate(self.pictures["reference"])}
        self._errors: dict[bytes, str] = {}
        self._facts = Table(stage.cache, "images", (p.key for side in self.pictures.values() for p in side))
        self._needs = {name: self._needs_of(name) for name in settings.extractors}
        self.tables = {
            name: Table(
                stage.cache,
                self._group(name),
                (need.key for side in needs.values() for need in side),
                holds_rows=not (settings.shard or settings.rehearsal),
            )
            for name, needs in self._needs.items()
        }

    @classmethod
    def of(cls, stage: Stage, settings: ScoreSettings) -> Self:
        return cls(stage, settings, {side: stage.samples(side) for side in ("generated", "reference")})

    def rows(self, extractor: str, side: Side) -> NDArray[np.intp]:
        """Each sample's row in the extractor's table."""
        return self.tables[extractor].rows(need.key for need in self._needs[extractor][side])

    def run(self) -> dict[Side, SideReport]:
        self.extract()
        reports = {side: self._report(side) for side in self.pictures}
        for side, report in reports.items():
            self._guard(side, report)
        return reports

    def extract(self) -> None:
        """Compute the rows that the cache lacks: all, or a shard's."""
        shard, specs = self._settings.shard, self._settings.extractors
        units = [unit for unit in self._units() if not shard or shard.owns(unit.piece)]
        wanted = {need.extractor for unit in units for need in unit.needs}
        wanted |= specs.keys() if self._settings.rehearsal and not shard else set()
        if wanted or units:
            from tasks.extraction.batching import Feeder

            tables = {name: table for name, table in self.tables.items() if name in wanted}
            self._feed(units, {n: Feeder(self._stage, n, specs[n], self._settings, t) for n, t in tables.items()})

    def _pictures(self, side: Side, samples: list[Sample]) -> list[Picture]:
        decoding = self._settings.decoding[side].model_dump_json()
        pictures = []
        for sample in samples:
            content = sample.content
            assert content
            layout = f"{content.shape} {content.dtype} {content.planar} {content.error}"
            pictures.append(Picture(side, sample, _key(f"{content.digest} {layout} {decoding}".encode())))
        return pictures

    def _group(self, name: str) -> str:
        spec, request = self._settings.extractors[name], self._stage.request
        weights = {role: request.assets[asset].digest for role, asset in spec.assets.items()}
        precision = self._settings.precision if request.device == "cuda" else "exact"
        return digest_json([spec.entry, spec.reads, spec.options, weights, precision])[:32]

    def _needs_of(self, name: str) -> dict[Side, list[Need]]:
        reads = self._settings.extractors[name].reads
        generated = []
        for picture in self.pictures["generated"]:
            sample, pictures = picture.sample, () if reads == "prompt" else (picture,)
            shown = (
                (*pictures, self.pictures["reference"][self._partner[sample.pair_id]]) if reads == "pair" else pictures
            )
            prompt = (sample.prompt or "").encode() if "prompt" in reads else b""
            key = picture.key if reads == "image" else _key(b"".join(p.key for p in shown) + prompt)
            generated.append(Need(name, key, shown, sample))
        metrics = self._settings.metrics.values()
        compares = any(name in metric.extractors and metric.compares_sets for metric in metrics)
        reference = [Need(name, p.key, (p,), p.sample) for p in self.pictures["reference"]] if compares else []
        return {"generated": generated, "reference": reference}

    def _places(self) -> Iterator[list[tuple[Side, int]]]:
        """The samples of each unit, in an order that does not depend on what is cached."""
        has_pairs = any(spec.reads == "pair" for spec in self._settings.extractors.values())
        paired = set()
        for index, picture in enumerate(self.pictures["generated"]):
            partners = [self._partner[picture.sample.pair_id]] if has_pairs else []
            paired.update(partners)
            yield [("generated", index), *(("reference", partner) for partner in partners)]
        for index in range(len(self.pictures["reference"])):
            if index not in paired:
                yield [("reference", index)]

    def _units(self) -> Iterator[Unit]:
        """Those with work to do. A row that several samples need belongs to the first."""
        missing = {name: table.missing_keys() for name, table in self.tables.items()}
        unseen = self._facts.missing_keys()
        piece = extraction_piece(self._settings.batch_size, self._stage.request.device)
        for position, places in enumerate(self._places() if unseen or any(missing.values()) else ()):
            unit = Unit(position // piece, [], [])
            for side, index in places:
                if (picture := self.pictures[side][index]).key in unseen:
                    unseen.remove(picture.key)
                    unit.unseen.append(picture)
                for name, needs in self._needs.items():
                    if needs[side] and (need := needs[side][index]).key in missing[name]:
                        missing[name].remove(need.key)
                        unit.needs.append(need)
            if unit.needs or unit.unseen:
                yield unit

    def _feed(self, units: list[Unit], feeders: dict[str, "Feeder"]) -> None:
        from tasks.extraction.extractor import Item

        view_of = {name: feeder.extractor.view for name, feeder in feeders.items()}
        plans, ahead = tee(_views(unit, view_of) for unit in units)
        stream = self._loader().load(self._job(*wanted) for views in ahead for wanted in views.values())
        facts: dict[bytes, tuple[int, ...]] = {}
        seen: dict[Side, SideReport] = {side: SideReport() for side in self.pictures}
        for done, (unit, views) in enumerate(zip(units, plans, strict=True)):
            self._stage.progress("Scoring", done, len(units))
            decoded = {key: next(stream) for key in views}
            for key, (picture, _) in views.items():
                if key not in self._errors and (decoded[key].error or any(p.key == key for p in unit.unseen)):
                    self._note(picture, decoded[key], facts, seen)
            for need in unit.needs:
                if all(decoded[picture.key].error is None for picture in need.pictures):
                    view = view_of[need.extractor]
                    images = tuple(decoded[p.key].views[views[p.key][1].index(view)] for p in need.pictures)
                    _check_pair(need.sample.id, [decoded[picture.key].size for picture in need.pictures])
                    feeders[need.extractor].feed(need.key, Item(need.sample.id, images, need.sample.prompt or ""))
            if done + 1 == len(units) or units[done + 1].piece != unit.piece:
                for feeder in feeders.values():
                    feeder.close_batch()
                if facts:
                    self._facts.add(list(facts), {"facts": np.array(list(facts.values()), np.int32)})
                    facts.clear()
        for feeder in feeders.values():
            feeder.finish()
        self._facts.save()

    def _job(self, picture: Picture, views: list[View]) -> Job:
        side, sample = picture.side, picture.sample
        assert sample.content
        return Job(f"{side} image {sample.id}", sample.content, self._settings.decoding[side], tuple(views))

    def _loader(self) -> Loader:
        spare_cores = available_cores() - 1 if self._stage.request.device != "cpu" else available_cores() // 2
        workers = self._settings.workers or max(1, min(spare_cores, 24))
        return self._stage.keep(f"loader {workers}", lambda: Loader(workers))

    def _note(
        self,
        picture: Picture,
        image: Decoded,
        facts: dict[bytes, tuple[int, ...]],
        seen: dict[Side, SideReport],
    ) -> None:
        """Remember what an image was like, and stop as soon as a guard is sure to refuse."""
        report = seen[picture.side]
        if image.error is not None:
            self._errors[picture.key] = image.error
            report.dropped.append(Dropped(id=picture.sample.id, reason=image.error))
        else:
            bits = sum(1 << FACTS.index(name) for name in {*image.conversions}) | image.blank
            facts[picture.key] = (bits, *image.size)
            report.blank += [picture.sample.id] * image.blank
        if image.error is not None or image.blank:
            self._guard(picture.side, report)

    def _report(self, side: Side) -> SideReport:
        pictures, report = self.pictures[side], SideReport()
        rows = self._facts.rows(picture.key for picture in pictures)
        facts = self._facts.columns.get("facts", np.zeros((len(self._facts.filled), 3), np.int32))[rows]
        report.dropped = [
            Dropped(id=p.sample.id, reason=self._errors[p.key]) for p in pictures if p.key in self._errors
        ]
        report.blank = [pictures[index].sample.id for index in np.flatnonzero(facts[:, 0] & 1)]
        counts = Counter({name: int((facts[:, 0] >> bit & 1).sum()) for bit, name in enumerate(FACTS) if bit})
        report.converted, report.count = dict(+counts), len(pictures) - len(report.dropped)
        has_pairs = any(spec.reads == "pair" for spec in self._settings.extractors.values())
        if has_pairs and (size := self._settings.generated_size):
            for picture, (_, width, height) in zip(pictures, facts.tolist(), strict=True):
                _check_pair(picture.sample.id, [(size, size), (width or size, height or size)])
        return report

    def _guard(self, side: Side, report: SideReport) -> None:
        total = len(self.pictures[side])
        if len(report.dropped) > self._settings.max_dropped * total:
            raise InputError(
                f"More than {self._settings.max_dropped:.0%} of the {total:,} {side} images cannot be read: "
                f"{some_of([f'{drop.id} ({drop.reason})' for drop in report.dropped])}.",
                "Repair or remove them, or raise --max-dropped to leave them out.",
            )
        if side == "generated" and len(report.blank) > self._settings.max_blank * total:
            raise IntegrityError(
                f"More than {self._settings.max_blank:.0%} of the {total:,} generated images are a single "
                f"colour: {some_of(report.blank)}.",
                "The generator has probably failed. If that is expected, raise --max-blank.",
            )


def _views(unit: Unit, view_of: dict[str, View]) -> Views:
    views: Views = {picture.key: (picture, []) for picture in unit.unseen}
    for need in unit.needs:
        for picture in need.pictures:
            if view_of[need.extractor] not in (wanted := views.setdefault(picture.key, (picture, []))[1]):
                wanted.append(view_of[need.extractor])
    return views


def _key(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


def _check_pair(sample_id: str, sizes: list[tuple[int, ...]]) -> None:
    if len(set(sizes)) > 1:
        generated, reference = ("×".join(map(str, size)) for size in sizes)
        raise InputError(
            f"The image {sample_id} is {generated} and its reference is {reference}.",
            "SSIM and LPIPS compare images of one size: resize one set, or leave those metrics out.",
        )

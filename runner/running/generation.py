"""The host's side of the generate stage: batch size, requests, and moving the images into place."""

import os
import posixpath
import shutil
import time
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from runner.contract.errors import ResourceError
from runner.contract.messages import Request
from runner.contract.samples import Sample, write_samples
from runner.contract.stages import BATCHES_NAME, IMAGES_NAME, GenerateOutputs, GenerateSettings
from runner.execution import Answer
from runner.execution.shards import sharing
from runner.results.folder import RunFolder
from runner.running.job import DEFAULT_SIZE, Job
from runner.running.references import KeptReference
from runner.session import mounted
from runner.sets.model import ImageSet
from runner.sets.runs import REFERENCE_NAME, list_described

USABLE_SHARE = 0.85
BYTES_PER_PIXEL = {"png": 2.2, "jpg": 0.4}
TYPICAL_STEPS = 20


@dataclass(frozen=True)
class Generated:
    images: ImageSet
    reference: ImageSet | None = None
    outputs: GenerateOutputs = field(default_factory=GenerateOutputs)
    provenance: dict[str, Any] | None = None


class Generation:
    def __init__(self, job: Job) -> None:
        self._job, self._session = job, job.session
        self.batch_size = min(job.scoring.batch_size or self._fitting_batch(), len(job.samples))
        self.compile = self._pays_to_compile() if job.generating.compile == "auto" else job.generating.compile == "on"

    def _fitting_batch(self) -> int:
        job, hardware = self._job, self._session.hardware
        if hardware.kind != "cuda":
            return job.task.generate.cpu_batch
        size = job.task.generate.gpu_batch
        spare = USABLE_SHARE * (hardware.memory or 16e9) - job.model_gpu_bytes()
        while size > 1 and size * job.gpu_bytes_per_image > spare:
            size //= 2
        return size

    def _pays_to_compile(self) -> bool:
        job = self._job
        work = len(job.samples) * (job.options.get("steps") or TYPICAL_STEPS) * job.relative_area
        is_long = job.task.generate.compile_from is not None and work >= job.task.generate.compile_from
        return is_long and self._session.hardware.kind == "cuda" and job.scoring.precision != "exact"

    def plan(self) -> dict[str, Any]:
        job = self._job
        if job.finished_images:
            return {"images": job.finished_images.identity}
        return {
            "samples": job.describe_samples(),
            "assets": {role: asset.digest for role, asset in job.model.assets(self._session).items()},
            "reference": job.reference_options,
            "image_format": job.image_format,
            **self._settings({}).model_dump(include={"generator", "batch_size", "precision", "compile"}),
            **self._session.conditions(job.model.environment(self._session)),
        }

    def bytes_to_write(self, folder: RunFolder) -> int:
        job = self._job
        # Nothing tells how large a user's function makes its images.
        if "size" not in job.options or (job.model.adapter and not job.options["size"]):
            return 0
        written = sum(
            1 for place in (folder.path, folder.stage("generate")) for _ in place.glob(f"{IMAGES_NAME}/**/*.*")
        )
        pixels = (len(job.samples) - written) * job.relative_area * DEFAULT_SIZE**2
        return int(pixels * BYTES_PER_PIXEL[job.image_format])

    def run(self, folder: RunFolder) -> Generated:
        job, session = self._job, self._session
        if job.finished_images:
            return Generated(job.finished_images)
        started, stage = time.monotonic(), folder.stage("generate")
        # By where their images end up: the folder in the stage's output, and the options that change.
        passes: dict[str, tuple[str, dict[str, Any]]] = {IMAGES_NAME: ("", {})}
        kept = None
        if job.reference_options and job.scorer.selection.needs_reference:
            passes[REFERENCE_NAME] = (REFERENCE_NAME, job.reference_options)
            kept = KeptReference(session, [self.plan(), self._settings(job.reference_options).options])
            kept.restore(stage / REFERENCE_NAME)
        for name, (subfolder, _) in passes.items():
            _move(folder.path / name, stage / subfolder / IMAGES_NAME)  # Back, for a resumed run.
        answers = self._ask(stage, dict(passes.values()))
        outputs = {name: self._merged(answers[subfolder]) for name, (subfolder, _) in passes.items()}
        broken = {drop.id: drop for made in outputs.values() for drop in made.dropped}
        sets = {}
        for name, (subfolder, _) in passes.items():
            _move(stage / subfolder / IMAGES_NAME, folder.path / name)
            sets[name] = self._list(folder.path / name, [s for s in job.samples if s.id not in broken])
        environment = job.model.environment(session)
        provenance = session.provenance(environment, answers[""][0].result, time.monotonic() - started)
        if kept:
            kept.keep(stage / REFERENCE_NAME, folder.path / REFERENCE_NAME)
            provenance["reference_seconds"] = round(max(answer.seconds for answer in answers[REFERENCE_NAME]), 2)
        provenance |= {"batch_size": self.batch_size, "compiled": self.compile, "precision": job.scoring.precision}
        return Generated(
            sets[IMAGES_NAME],
            sets.get(REFERENCE_NAME),
            outputs[IMAGES_NAME].model_copy(update={"dropped": list(broken.values())}),
            provenance | {"shards": len(answers[""])},
        )

    def _ask(self, stage: Path, changes: dict[str, dict[str, Any]]) -> dict[str, list[Answer]]:
        """Each shard's answer, by folder. Whole batches are dealt out in turn, so each is as in a lone process."""
        job, session = self._job, self._session
        samples, size, assets = job.samples, self.batch_size, job.model.assets(session)
        starts = range(0, len(samples), size)
        shards = session.shards(len(starts))
        requests: dict[str, dict[str, Request]] = {shard: {} for shard in shards}
        for (index, shard), subfolder in product(enumerate(shards), changes):
            place = posixpath.join(subfolder, shard).rstrip("/")
            share = (sample for start in starts[index :: len(shards)] for sample in samples[start : start + size])
            write_samples(stage / place / "samples.jsonl", share)
            requests[shard][place] = Request(
                entry="tasks.generate",
                device=session.hardware.kind,
                settings=self._settings(changes[subfolder]).model_dump(exclude={"total"})
                | ({"total": len(samples)} if shard else {}),
                assets=mounted(assets),
                samples={"samples": posixpath.join("output", place, "samples.jsonl")},
            )
        # A user's code gets a cache of its own, so that it cannot spoil another model's.
        own_code = assets["model"].digest if any(f.endswith(".py") for a in assets.values() for f in a.files) else None
        with sharing([stage / subfolder for subfolder in changes], shards, [IMAGES_NAME, BATCHES_NAME]):
            answers = session.execute(job.model.environment(session), stage, assets, requests, cache_key=own_code)
        return {sub: [answers[posixpath.join(sub, shard).rstrip("/")] for shard in shards] for sub in changes}

    def _merged(self, answers: list[Answer]) -> GenerateOutputs:
        """In the order of the samples. The guards' limits hold for all shards together."""
        outputs, samples = GenerateOutputs(), self._job.samples
        for answer in answers:
            outputs.add(GenerateOutputs.model_validate(answer.result.outputs))
        if len(answers) > 1:
            position = {sample.id: index for index, sample in enumerate(samples)}
            outputs.dropped.sort(key=lambda drop: position.get(drop.id, -1))
            for ids in outputs.marks.values():
                ids.sort(key=lambda id: position.get(id, -1))
            outputs.guard(self._settings({}), len(samples))
        return outputs

    def _settings(self, changes: dict[str, Any]) -> GenerateSettings:
        job = self._job
        # A reference from the model itself is sampled on the model's own schedule.
        unused = [*job.task.generate.reference_from.values(), *["time_grid"] * bool(changes)]
        options = {name: value for name, value in job.options.items() if name not in unused} | changes
        return GenerateSettings(
            generator=job.model.generator,
            options=options | ({"adapter": job.model.adapter} if job.model.adapter else {}),
            batch_size=self.batch_size,
            precision=job.scoring.precision,
            compile=self.compile,
            max_blank=job.scoring.max_blank,
            max_nonfinite=job.generating.max_nonfinite,
        )

    def _list(self, folder: Path, samples: list[Sample]) -> ImageSet:
        names = [str(sample.image) for sample in samples]
        # A stage must not get the host to read other files for it.
        folders = {parent for inside in set(map(posixpath.dirname, names)) for parent in Path(inside, "file").parents}
        if any(os.path.islink(f"{folder}/{name}".removesuffix("/.")) for name in (*folders, *names)):  # noqa: PTH114
            raise ResourceError("The generator wrote links in place of images.", "It must write files.")
        return list_described(self._session.store, folder, samples, names)


def _move(source: Path, target: Path) -> None:
    if source.exists():
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)

"""The host's side of the generate stage: batch size, requests, and moving the images into place."""

import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.contract.errors import ResourceError
from runner.contract.messages import Request, Result
from runner.contract.samples import Sample, write_samples
from runner.contract.stages import IMAGES_NAME, GenerateOutputs, GenerateSettings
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
        if "size" not in job.options:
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
        environment, assets = job.model.environment(session), job.model.assets(session)
        # By where their images end up: the folder in the stage's output, the samples, and the options that change.
        requests: dict[str, tuple[str, list[Sample], dict[str, Any]]] = {IMAGES_NAME: ("", job.samples, {})}
        kept = None
        if job.reference_options and job.scorer.selection.needs_reference:
            requests[REFERENCE_NAME] = (REFERENCE_NAME, job.samples, job.reference_options)
            kept = KeptReference(session, [self.plan(), self._settings(job.reference_options).options])
            kept.restore(stage / REFERENCE_NAME)
        results: dict[str, Result] = {}
        finished: dict[str, float] = {}
        # A user's code gets a cache of its own, so that it cannot spoil another model's.
        own_code = assets["model"].digest if any(f.endswith(".py") for a in assets.values() for f in a.files) else None
        with session.worker(environment, stage, assets, cache_key=own_code) as worker:
            for name, (subfolder, samples, changes) in requests.items():
                _move(folder.path / name, stage / subfolder / IMAGES_NAME)  # Back, for a resumed run.
                write_samples(stage / subfolder / "samples.jsonl", samples)
                request = Request(
                    entry="tasks.generate",
                    device=session.hardware.kind,
                    settings=self._settings(changes).model_dump(),
                    assets=mounted(assets),
                    samples={"samples": Path("output", subfolder, "samples.jsonl").as_posix()},
                )
                results[name] = worker.ask(request, subfolder)
                finished[name] = time.monotonic()
        outputs = {name: GenerateOutputs.model_validate(result.outputs) for name, result in results.items()}
        broken = {drop.id: drop for made in outputs.values() for drop in made.dropped}
        sets = {}
        for name, (subfolder, samples, _) in requests.items():
            _move(stage / subfolder / IMAGES_NAME, folder.path / name)
            sets[name] = self._list(folder.path / name, [s for s in samples if s.id not in broken])
        provenance = session.provenance(environment, results[IMAGES_NAME], time.monotonic() - started)
        if kept:
            kept.keep(stage / REFERENCE_NAME, folder.path / REFERENCE_NAME)
            provenance["reference_seconds"] = round(finished[REFERENCE_NAME] - finished[IMAGES_NAME], 2)
        return Generated(
            sets[IMAGES_NAME],
            sets.get(REFERENCE_NAME),
            outputs[IMAGES_NAME].model_copy(update={"dropped": list(broken.values())}),
            provenance | {"batch_size": self.batch_size, "compiled": self.compile, "precision": job.scoring.precision},
        )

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
        if any(
            (folder / place).is_symlink() for place in {p for name in names for p in (Path(name), *Path(name).parents)}
        ):
            raise ResourceError("The generator wrote links in place of images.", "It must write files.")
        return list_described(self._session.store, folder, samples, names)


def _move(source: Path, target: Path) -> None:
    if source.exists():
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)

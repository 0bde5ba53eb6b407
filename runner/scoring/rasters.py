"""The host's side of the prepare stage. Prepared pictures are kept by their source's content."""

import os
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path

from runner.contract.messages import Request
from runner.contract.samples import Content, Sample, write_samples
from runner.contract.stages import PLAIN, PREPARED_NAME, PrepareOutputs, PrepareSettings
from runner.session import Session
from runner.sets.folders import list_folder
from runner.sets.model import ImageSet
from runner.store import require_space


def prepare(session: Session, images: ImageSet, settings: PrepareSettings) -> ImageSet:
    """The set with its rasters replaced by pictures. One that cannot be read keeps its place, with the reason."""
    rasters = {
        c.digest: s for s in images.samples if (c := s.content) and not c.error and (settings.square or c.is_tiff)
    }
    if not rasters:
        return images
    environment = session.environment("geo")
    rule = settings.model_dump(include={"square", "decoding"})
    folder = session.cached("prepared", [rule, session.backend.identity(environment), session.code[0]])
    folder.mkdir(exist_ok=True)
    errors: dict[str, str] = {}
    if missing := _missing(folder, rasters):
        errors = _run_stage(session, replace(images, samples=missing), settings, folder)
    stored = _stored(folder)
    names = {digest: stored[digest] for digest in rasters if digest in stored and _treatment(stored[digest]) != PLAIN}
    pictures = list_folder(session.store, folder, only=list(names.values()))
    contents = {digest: picture.content for digest, picture in zip(names, pictures.samples, strict=True)}
    contents |= {digest: Content("", "", error=reason) for digest, reason in errors.items()}
    sources = [sample.content.digest if sample.content else "" for sample in images.samples]
    samples = [replace(s, content=contents.get(d, s.content)) for s, d in zip(images.samples, sources, strict=True)]
    treatments = Counter(_treatment(names[digest]) for digest in sources if digest in names)
    roots = pictures.roots + ([] if settings.square else images.roots)
    return replace(images, samples=samples, roots=roots, prepared=dict(treatments))


def _stored(folder: Path) -> dict[str, str]:
    return {name.partition(".")[0]: name for name in os.listdir(folder)}  # noqa: PTH208


def _missing(folder: Path, rasters: dict[str, Sample]) -> list[Sample]:
    stored = _stored(folder)
    return [sample for digest, sample in rasters.items() if digest not in stored]


def _treatment(name: str) -> str:
    return name.split(".")[1]


def _run_stage(session: Session, rasters: ImageSet, settings: PrepareSettings, folder: Path) -> dict[str, str]:
    environment = session.environment("geo")
    session.provide([], [environment])
    require_space(folder, 3 * (settings.square or 0) ** 2 * rasters.count, "the prepared references")
    # In the store, where its log outlives a failure.
    output = session.store.hold("scores", f"prepare-{uuid.uuid4().hex[:12]}")
    write_samples(output / "rasters.jsonl", rasters.as_mounted("rasters"))
    request = Request(
        entry="tasks.geo.prepare",
        settings=settings.model_dump() | {"listed_after": session.store.opened},
        samples={"rasters": "output/rasters.jsonl"},
    )
    try:
        with session.worker(environment, output, {}, rasters.mounts("rasters")) as worker:
            return PrepareOutputs.model_validate(worker.ask(request).outputs).errors
    finally:
        for finished in output.glob(f"{PREPARED_NAME}/[!.]*"):
            finished.replace(folder / finished.name)

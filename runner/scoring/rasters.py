"""The host's side of the prepare stage. Prepared pictures are kept by their source's content."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from runner.contract.messages import Request
from runner.contract.samples import Content, write_samples
from runner.contract.stages import PLAIN, PREPARED_NAME, PrepareOutputs, PrepareSettings
from runner.digests import digest_file
from runner.session import Session
from runner.sets.folders import list_folder
from runner.sets.model import ImageSet
from runner.store import require_space

# A kept picture is named SOURCE.TREATMENT.CHECK.ppm, with the start of its own digest.
CHECK_DIGITS = 16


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
    with session.store.exclusive(f"prepare-{folder.name}"):
        # In the store, where its log outlives a failure, and its pictures a killed host.
        output = session.store.hold("scores", f"prepare-{folder.name}")
        _keep_finished(output, folder)
        names, pictures = _intact(session, folder, rasters)
        if missing := [sample for digest, sample in rasters.items() if digest not in names]:
            errors = _run_stage(session, replace(images, samples=missing), settings, output, folder)
            names, pictures = _intact(session, folder, rasters)
    names = {digest: name for digest, name in names.items() if _treatment(name) != PLAIN}
    contents = {p.id.partition(".")[0]: p.content for p in pictures.samples if _treatment(p.id) != PLAIN}
    contents |= {digest: Content("", "", error=reason) for digest, reason in errors.items()}
    sources = [sample.content.digest if sample.content else "" for sample in images.samples]
    samples = [replace(s, content=contents.get(d, s.content)) for s, d in zip(images.samples, sources, strict=True)]
    treatments = Counter(_treatment(names[digest]) for digest in sources if digest in names)
    roots = pictures.roots + ([] if settings.square else images.roots)
    return replace(images, samples=samples, roots=roots, prepared=dict(treatments))


def _intact(session: Session, folder: Path, digests: Iterable[str]) -> tuple[dict[str, str], ImageSet]:
    """The stored pictures' names by their source's digest, and their listing. Damaged ones are removed."""
    stored = {name.partition(".")[0]: name for name in os.listdir(folder)}  # noqa: PTH208
    names = {digest: stored[digest] for digest in digests if digest in stored}
    pictures = list_folder(session.store, folder, only=list(names.values()))
    for (digest, name), picture in zip(list(names.items()), pictures.samples, strict=True):
        if not picture.content or name.split(".")[2] != picture.content.digest[:CHECK_DIGITS]:
            (folder / names.pop(digest)).unlink()
    return names, pictures


def _keep_finished(output: Path, folder: Path) -> None:
    for finished in output.glob(f"{PREPARED_NAME}/[!.]*"):
        finished.replace(folder / f"{finished.stem}.{digest_file(finished)[:CHECK_DIGITS]}.ppm")


def _treatment(name: str) -> str:
    return name.split(".")[1]


def _run_stage(
    session: Session, rasters: ImageSet, settings: PrepareSettings, output: Path, folder: Path
) -> dict[str, str]:
    environment = session.environment("geo")
    session.provide([], [environment])
    require_space(folder, 3 * (settings.square or 0) ** 2 * rasters.count, "the prepared references")
    write_samples(output / "rasters.jsonl", rasters.as_mounted("rasters"))
    request = Request(
        entry="tasks.geo.prepare",
        settings=settings.model_dump() | {"listed_after": session.store.opened},
        samples={"rasters": "output/rasters.jsonl"},
    )
    try:
        answers = session.execute(environment, output, {}, {"": {"": request}}, rasters.mounts("rasters"))
    finally:
        _keep_finished(output, folder)
    return PrepareOutputs.model_validate(answers[""].result.outputs).errors

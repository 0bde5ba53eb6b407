"""The sample list: which prompts, with which seeds, file names and reference images."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from runner.catalog import MANIFESTS, builtin_catalog, unknown
from runner.catalog.models import PromptSet, Task
from runner.contract.errors import InputError, some_of
from runner.contract.samples import Sample
from runner.digests import digest_json, sample_seed
from runner.session import Session
from runner.sets.containers import list_containers
from runner.sets.matching import find_by_id
from runner.sets.model import ImageSet
from runner.sets.prompts import check_prompts, read_prompts

MAX_STEM = 120
PLAIN_ID = re.compile(r"[\w-]{1,60}(/[\w-]{1,60}){0,3}", re.ASCII)


@dataclass(frozen=True)
class Source:
    """Where the prompts come from. An unconditional task has neither a file nor a named set."""

    name: str | None = None
    file: Path | None = None
    named: PromptSet | None = None

    @property
    def needs_download(self) -> bool:
        return bool(self.named and not self.file)

    @property
    def brings_reference(self) -> bool:
        return bool(self.named and (self.named.reference or self.named.shards))


@dataclass(frozen=True)
class Chosen:
    prompts: list[Sample]
    has_ids: bool = False
    # Where prompts and images come in the same files.
    images: ImageSet | None = None


def find_source(task: Task, given: str | None) -> Source:
    if given and not task.prompts:
        raise InputError(f"The task {task.name} takes no prompts.", "Leave out --prompts, or use --task sana.")
    if not (name := given or task.prompts):
        return Source()
    sets = builtin_catalog().prompt_sets
    if named := sets.get(name.lower()):
        return Source(name.lower(), MANIFESTS / named.file if named.file else None, named)
    path = (Path() if given else task.folder) / Path(name).expanduser()
    if not path.is_file():
        raise unknown("prompt file or set", name, sets)
    return Source(file=path)


def choose_prompts(session: Session, source: Source, count: int | None) -> Chosen:
    named = source.named
    if named and named.shards:
        return _enough(_from_shards(session, named.shards, count), count)
    if named and named.asset:
        asset = session.assets.require([named.asset])[named.asset]
        prompts = read_prompts(asset.file, next(iter(asset.files)))
    elif source.file and source.file.suffix.lower() == ".parquet":
        return _enough(_captioned(list_containers(session.store, source.file, [source.file], count)), count)
    elif source.file:
        prompts = read_prompts(source.file)
    elif count is None:
        raise InputError("The task has no default number of samples.", "Pass --samples.")
    else:
        return Chosen([Sample(f"{index:05d}") for index in range(count)])
    return _enough(Chosen(balanced(prompts.samples, count), prompts.has_ids), count)


def _from_shards(session: Session, shards: list[str], count: int | None) -> Chosen:
    """Shards are fetched one by one, and only until there are enough rows."""
    files: list[Path] = []
    for shard in shards:
        asset = session.assets.require([shard])[shard]
        files.append(asset.file)
        if count is not None or shard == shards[-1]:
            images = list_containers(session.store, Path(next(iter(asset.files))), files, count, as_named=True)
            if len(images.samples) == count:
                break
    return _captioned(images)


def _captioned(images: ImageSet) -> Chosen:
    return Chosen([Sample(sample.id, sample.prompt) for sample in images.samples], True, images)


def _enough(chosen: Chosen, count: int | None) -> Chosen:
    if len(chosen.prompts) < (count or 1):
        raise InputError(
            f"{count or 1:,} samples were asked for, and there are {len(chosen.prompts):,} prompts.",
            "Lower --samples. For more images from the same prompts, use --seeds-per-prompt.",
        )
    check_prompts(chosen.prompts)
    return chosen


def balanced(samples: list[Sample], count: int | None) -> list[Sample]:
    """The first `count`, taken from each category in turn, in the order of the file."""
    seen: Counter[str | None] = Counter()
    turns = []
    for index, sample in enumerate(samples):
        turns.append((seen[sample.category], index))
        seen[sample.category] += 1
    return [samples[index] for index in sorted(index for _, index in sorted(turns)[:count])]


def with_seeds(prompts: list[Sample], seed: int, repeats: int, image_format: str) -> list[Sample]:
    """Repeat k of a prompt has the noise that it would have alone under --seed plus k."""
    samples = [
        replace(
            prompt,
            id=prompt.id if repeats == 1 else f"{prompt.id}-seed{seed + repeat}",
            seed=sample_seed(seed + repeat, prompt.id),
            group=None if repeats == 1 else prompt.id,
            repeat=repeat,
        )
        for prompt in prompts
        for repeat in range(repeats)
    ]
    for sample, stem in zip(samples, file_stems([sample.id for sample in samples]), strict=True):
        sample.image = f"{stem}.{image_format}"
    return samples


def file_stems(ids: list[str]) -> list[str]:
    """An id is text: whatever it holds, its file is visible, inside the folder, and distinct on any file system."""
    stems = [id if PLAIN_ID.fullmatch(id) else re.sub(r"^\.", "%2E", quote(id, safe="")) for id in ids]
    counts = Counter(stem.lower() for stem in stems)
    return [
        stem if len(stem) <= MAX_STEM and counts[stem.lower()] == 1 else f"{stem[:MAX_STEM]}+{digest_json(id)[:12]}"
        for id, stem in zip(ids, stems, strict=True)
    ]


def matching_images(images: ImageSet, wanted: list[Sample], what: str) -> ImageSet:
    """The image that belongs to each of `wanted`, under that sample's id."""
    found = find_by_id(wanted, images.samples)
    if lacking := [sample.id for sample, image in zip(wanted, found, strict=True) if image is None]:
        raise InputError(
            f"{images.path} has no {what} image for: {some_of(lacking)}.",
            f"Its images have ids like {images.samples[0].id!r}. Check that the prompts and images belong together.",
        )
    pairs = zip(wanted, found, strict=True)
    return replace(images, samples=[replace(sample, content=image.content) for sample, image in pairs if image])

"""Which prompt belongs to which image, and which reference image to which sample."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from runner.contract.errors import InputError, some_of
from runner.contract.samples import Sample
from runner.sets.model import ImageSet
from runner.sets.names import natural_order, without_suffix
from runner.sets.prompts import Prompts, read_prompts
from runner.sets.text import read_text

METADATA_FILES = ("metadata.jsonl", "metadata.csv")


def with_prompts(images: ImageSet, source: Path | None) -> ImageSet:
    """Prompts from a file, from a folder of .txt files, or else from the set itself."""
    if source is None and all(sample.prompt for sample in images.samples):
        return images
    source = source or next((images.path / n for n in METADATA_FILES if (images.path / n).is_file()), images.path)
    if source.is_dir() or source == images.path:
        return _with_sidecars(images, source)
    prompts = read_prompts(source)
    found = find_by_id(images.samples, prompts.samples) if prompts.has_ids else _by_position(images, prompts)
    if lacking := [sample.id for sample, prompt in zip(images.samples, found, strict=True) if prompt is None]:
        raise InputError(
            f"{source} has no prompt for: {some_of(lacking)}. Its ids look like {prompts.samples[0].id!r}.",
            "An id is an image's path inside the set, without the suffix.",
        )
    pairs = zip(images.samples, found, strict=True)
    return replace(images, samples=[replace(s, prompt=p.prompt, metadata=p.metadata) for s, p in pairs if p])


def _with_sidecars(images: ImageSet, folder: Path) -> ImageSet:
    samples = []
    for sample in images.samples:
        files = (folder / f"{without_suffix(sample.id)}{suffix}" for suffix in (".txt", ".TXT"))
        sidecar = next((file for file in files if file.is_file()), None)
        samples.append(replace(sample, prompt=read_text(sidecar).strip()) if sidecar else sample)
    if lacking := [sample.id for sample in samples if sample.prompt is None]:
        raise InputError(
            f"These images have no prompt: {some_of(lacking)}.",
            "Pass --prompts FILE, or put a .txt file of the same name beside each image.",
        )
    return replace(images, samples=samples)


def _by_position(images: ImageSet, prompts: Prompts) -> list[Sample | None]:
    ids = sorted({sample.pair_id for sample in images.samples}, key=natural_order)
    if len(ids) != len(prompts.samples):
        raise InputError(
            f"There are {len(ids):,} images and {len(prompts.samples):,} prompts without ids.",
            "Give one prompt for each image, in the order of their names, or a file with an `id` column.",
        )
    by_id = dict(zip(ids, prompts.samples, strict=True))
    return [by_id[sample.pair_id] for sample in images.samples]


def _file_name(id: str) -> str:
    return without_suffix(id).rpartition("/")[2].lower()


def _number(id: str) -> str | None:
    """Spreadsheets drop leading zeros, and COCO puts a prefix before its numbers."""
    match = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)(?:\.0)?", _file_name(id))
    return match[1] if match else None


def find_by_id(samples: list[Sample], candidates: list[Sample]) -> list[Sample | None]:
    """Each sample's candidate: by whole id, else by file name, else by number, where these are unique."""
    best: list[Sample | None] = [None] * len(samples)
    spellings: list[Callable[[str], str | None]] = [str, without_suffix, _file_name, _number]
    for spell in spellings:
        keys = [{spell(name) for name in (sample.id, sample.image) if name} for sample in samples]
        offered = [({spell(name) for name in (c.id, c.image) if name}, c) for c in candidates]
        counts = Counter(key for names, _ in offered for key in names)
        unique = {key: c for names, c in offered for key in names if key is not None and counts[key] == 1}
        taken = Counter(key for names in keys for key in names)
        found = [
            next((unique[k] for k in names if k in unique and (taken[k] == 1 or spell is without_suffix)), None)
            for names in keys
        ]
        if found.count(None) < best.count(None):
            best = found
        if None not in best:
            break
    return best


def check_pairs(samples: list[Sample], reference: ImageSet, metrics: list[str], *, both_ways: bool) -> None:
    ours, theirs = {sample.pair_id for sample in samples}, {sample.id for sample in reference.samples}
    problems = [f"no reference image for {some_of(sorted(ours - theirs))}"] if ours - theirs else []
    if both_ways and theirs - ours:
        problems.append(f"no generated image for {some_of(sorted(theirs - ours))}")
    if problems:
        raise InputError(
            f"{', '.join(metrics)} compares images of the same id, and there is {'; and '.join(problems)}.",
            "Give both sets the same file names (the suffix may differ).",
        )

"""The fMoW test split, listed as FlowSat lists it: `<root>/<sequence>/<stem>.tif`, with a sidecar and a caption."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.sets.fmow.sidecars import read_sidecar
from runner.sets.names import ids_of, is_hidden
from runner.sets.text import read_text

ENDINGS = ("_rgb.tif", "_rgb.jpg", "_rgb.png")
IMAGE_LAYOUT = "<fmow_test_root>/<sequence>/<stem>_rgb.tif, with <stem>_rgb.json beside it"
CAPTION_LAYOUT = "<caption_root>/test/<sequence>/<stem>_rgb.txt"


@dataclass
class Candidate:
    """It keeps its place in the list, and so in its noise group, even if it is then dropped."""

    sample: Sample
    file: str
    problem: str | None = None


def list_candidates(
    root: Path, captions: Path | None, ids: list[str] | None, limit: int | None, *, with_metadata: bool
) -> list[Candidate]:
    """Nothing is remembered, so added and removed captions are always noticed."""
    if not root.is_dir():
        raise InputError(f"--fmow_test_root {root} is not a folder.", f"It should hold {IMAGE_LAYOUT}.")
    if captions and not (captions / "test").is_dir():
        hint = f" Try --caption_root {captions.parent}." if captions.name == "test" else ""
        raise InputError(f"{captions} has no folder `test`.", f"Captions are expected at {CAPTION_LAYOUT}.{hint}")
    if ids is not None:
        files = [_file_of(root, id) for id in ids[:limit]]
    else:
        assert captions
        # In string order, as published: _10_ comes before _1_.
        files = sorted(islice(_discover(root, captions), limit), key=lambda file: file[:-4].split("/"))
    if not any((root / file).exists() for file in files):
        raise InputError(
            f"No sample was found under {root}.",
            f"Images are expected at {IMAGE_LAYOUT}, captions at {CAPTION_LAYOUT}.",
        )
    candidates = [Candidate(Sample(id), file) for id, file in zip(ids_of(files), files, strict=True)]
    for candidate in candidates:
        try:
            _describe(candidate, root, captions, with_metadata)
        except InputError as error:
            candidate.problem = error.cause.replace(f"{root}/", "").replace(f"{captions}/", "").rstrip(".")
    return candidates


def _discover(root: Path, captions: Path) -> Iterator[str]:
    for sequence in sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and not is_hidden(entry.name)):
        names = {entry.name for entry in os.scandir(root / sequence) if not is_hidden(entry.name)}
        for name in (name for ending in ENDINGS for name in sorted(names) if name.endswith(ending)):
            caption = captions / "test" / sequence / f"{name[:-4]}.txt"
            if f"{name[:-4]}.json" in names and caption.is_file() and caption.stat().st_size:
                yield f"{sequence}/{name}"


def _file_of(root: Path, id: str) -> str:
    options = [id + ending[-4:] for ending in ENDINGS]
    return next((file for file in options if (root / file).exists()), options[0])


def _describe(candidate: Candidate, root: Path, captions: Path | None, with_metadata: bool) -> None:
    sample, stem = candidate.sample, candidate.file[:-4]
    sample.metadata = {"place": stem.partition("/")[0]}
    if captions:
        sample.prompt = read_text(captions / "test" / f"{stem}.txt").strip()
        if not sample.prompt:
            raise InputError("its caption is empty", "")
    if with_metadata:
        sample.metadata |= read_sidecar(root / f"{stem}.json")

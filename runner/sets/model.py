"""A listed set, and how a stage gets to see it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.contract.samples import Content, Sample
from runner.digests import digest_json

MAX_SAMPLES = 10_000_000
MAX_LINKED_FOLDERS = 64


@dataclass(frozen=True)
class ImageSet:
    path: Path
    samples: list[Sample]
    # The folders and files that hold every sample's bytes.
    roots: list[str] = field(default_factory=list)
    skipped: int = 0
    # What was done to its rasters beforehand, and to how many.
    prepared: dict[str, int] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """Ids and content in order, wherever they are stored."""
        return digest_json([(sample.id, sample.content and sample.content.digest) for sample in self.samples])

    @property
    def identity(self) -> str:
        """All of the set that reaches a result."""
        described = [
            (s.prompt, s.seed, s.metadata, s.group, s.repeat, c.shape, c.dtype, c.error)
            for s in self.samples
            if (c := s.content) and (s.prompt or s.seed or s.metadata or c.shape or c.error)
        ]
        return digest_json([self.digest, self.skipped, described])

    @property
    def count(self) -> int:
        return len(self.samples)

    def count_for(self, *, pooled: bool) -> int:
        """FID and its like take each seed of the prompts apart."""
        return self.count if pooled else sum(sample.repeat == 0 for sample in self.samples)

    def mounts(self, role: str) -> dict[str, Path]:
        return {f"inputs/{role}/{index}": Path(root) for index, root in enumerate(self.roots)}

    def as_mounted(self, role: str) -> Iterator[Sample]:
        """The samples, with paths as the stage sees them."""
        for sample in self.samples:
            assert sample.content
            yield replace(sample, content=self._mounted(sample.content, role))

    def _mounted(self, content: Content, role: str) -> Content:
        for index, root in enumerate(self.roots):
            if content.file == root or content.file.startswith(root + os.sep):
                return replace(content, file=f"inputs/{role}/{index}{content.file[len(root) :]}")
        return replace(content, file="")


@dataclass(frozen=True)
class Statistics:
    path: Path
    digest: str
    dimensions: int
    has_moments: bool
    feature_count: int | None
    # Absent from other tools' files.
    header: dict[str, Any] | None

    @property
    def count(self) -> int | None:
        return self.header["count"] if self.header else self.feature_count

    @property
    def identity(self) -> str:
        return digest_json([self.digest, self.path.name])

    def count_for(self, *, pooled: bool) -> int | None:
        return self.count


def roots_of(folder: str, files: list[str]) -> list[str]:
    """`folder`, and the folders outside it that its links lead to."""
    outside = sorted({os.path.dirname(file) for file in files if not file.startswith(folder + os.sep)})  # noqa: PTH120
    if len(outside) > MAX_LINKED_FOLDERS:
        outside = [os.path.commonpath(outside)]
    if os.sep in outside:
        raise InputError(
            f"The links in {folder} lead all over the file system, which a stage may not see.",
            "Copy the images into one folder (cp -rL).",
        )
    return [folder, *outside]

"""Sample lists: one JSON object a line, beside the request."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from runner.contract.files import atomic

MAX_IMAGE_BYTES = 4 << 30


@dataclass(slots=True)
class Content:
    """Where an image's bytes are: a whole file, or a range of one."""

    file: str
    digest: str
    offset: int = 0
    size: int | None = None
    deflated: bool = False
    # Set where the bytes are an array and not an image file: its layout, in NumPy's terms.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    planar: bool = False
    is_tiff: bool = False
    # Why the host could not read it. The sample is then dropped.
    error: str | None = None


@dataclass(slots=True)
class Sample:
    id: str
    prompt: str | None = None
    seed: int | None = None
    metadata: dict[str, Any] | None = None
    # With several seeds for each prompt: the prompt's id, and which of its seeds this is.
    group: str | None = None
    repeat: int = 0
    # The file name that a generator gives this sample's image.
    image: str | None = None
    content: Content | None = None

    @property
    def pair_id(self) -> str:
        """The id of the reference image that belongs to this sample."""
        return self.group or self.id

    @property
    def cluster(self) -> str:
        """Samples that share it are not independent: those of one place, or of one prompt."""
        return str((self.metadata or {}).get("place", self.pair_id))

    @property
    def category(self) -> str | None:
        category = (self.metadata or {}).get("category")
        return None if category in (None, "") else str(category).strip().lower()


SAMPLE = TypeAdapter(Sample)


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        file.writelines(SAMPLE.dump_json(sample, exclude_none=True) + b"\n" for sample in samples)


def read_samples(path: Path) -> list[Sample]:
    with path.open("rb") as file:
        return [SAMPLE.validate_json(line) for line in file]

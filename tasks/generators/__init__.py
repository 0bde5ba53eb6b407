"""Generators. Each module has `load(stage, settings)`, which returns a `Generator`."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.contract.samples import Sample
from tasks.data.decoding import Pixels


@dataclass
class Batch:
    """Each list has an entry for every sample."""

    images: list[Pixels]
    # By place, from first to last (conditioning, latents, pixels): whether all values there were finite.
    finite: dict[str, list[bool]] = field(default_factory=dict)
    # By what is counted: truncated (the prompt), flagged (by a safety checker).
    marks: dict[str, list[bool]] = field(default_factory=dict)


class Generator(Protocol):
    # All that decides the images beside the weights and the samples. It becomes part of the protocol.
    resolved: dict[str, Any]

    def __call__(self, samples: list[Sample]) -> Batch: ...

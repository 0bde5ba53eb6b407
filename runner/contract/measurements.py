"""What the host shares with stages that measure: a paired measurement, and the run of a task without images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydantic import Field

from runner.contract.errors import RunnerError
from runner.contract.messages import Message, Shard

IMAGE_NAME = "image.png"


class Measurement(Message):
    """One case, under one clock for each member."""

    label: str = Field(description="Names the row in messages.")
    folder: str = Field(description="Where its artifacts go, below the stage's output.")
    row: dict[str, Any]
    case: dict[str, Any]
    seeds: list[int]
    grids: list[list[float]]


class Outcome(Message):
    metrics: dict[str, float]
    context: list[float] = Field(description="The native context, as this machine computes it.")
    fields: dict[str, Any] = Field({}, description="Other fields of the row, as this machine computes them.")


class MeasureSettings(Message):
    runtime: str = Field(description="The module whose `load(stage, options)` returns the runtime.")
    options: dict[str, Any]
    measurements: list[Measurement]


class MeasureOutputs(Message):
    outcomes: list[Outcome]
    fingerprints: dict[str, str] = Field({}, description="Of the loaded models, by name.")
    facts: dict[str, Any] = {}


class SelfMeasuredSettings(Message):
    options: dict[str, Any]
    samples: int | None
    seed: int
    batch_size: int
    shard: Shard | None = None


class MeasuredSample(Message):
    id: str
    seed: int
    group: str = Field(description="Samples that share it are not independent.")
    values: dict[str, float]


class SelfMeasuredOutputs(Message):
    resolved: dict[str, Any] = Field(description="Settings that the model decided; part of the protocol.")
    samples: list[MeasuredSample]
    warnings: list[str] = []


def tensor_digest(values: Any) -> str:
    """SHA-256 of an array's or tensor's elements, row by row. Neither shape nor dtype is part of it."""
    array = values.detach().cpu().numpy() if hasattr(values, "detach") else values
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Say which row or file a refusal is about."""
    try:
        yield
    except RunnerError as error:
        raise type(error)(f"{place}: {error.cause}", error.remedy) from error.__cause__

"""A stage's request, progress lines and result. Paths are relative to the stage's working folder."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.contract.errors import FailureKind

RESULT_NAME = "result.json"
NEW_CACHE_NAME = "new-cache"
SERVE_VARIABLE = "RUNNER_SERVE"

Device = Literal["cpu", "cuda", "mps"]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)


class Shard(Message):
    """Of the fixed pieces of a stage's work, every `count`th from `index`."""

    index: int
    count: int

    def owns(self, piece: int) -> bool:
        return piece % self.count == self.index


class MountedAsset(Message):
    folder: str
    digest: str


class Request(Message):
    """One piece of work. Its outputs go into the folder that holds the request file."""

    format: Literal[1] = 1
    entry: str = Field(description="The module whose `run(stage)` does the work.")
    device: Device = "cpu"
    settings: dict[str, Any] = {}
    assets: dict[str, MountedAsset] = {}
    samples: dict[str, str] = Field({}, description="JSON Lines sample lists, by role.")


class Progress(Message):
    """A line on the stage's standard output."""

    label: str = ""
    done: int = 0
    total: int = 0
    finished: bool = Field(False, description="The result is written, and the stage awaits another request.")


class Failure(Message):
    kind: FailureKind
    cause: str
    remedy: str


class Result(Message):
    """Written last, by a rename, beside the request."""

    format: Literal[1] = 1
    failure: Failure | None = None
    outputs: dict[str, Any] = {}
    versions: dict[str, str] = Field({}, description="The libraries that did the work.")
    cache_used: list[str] = Field([], description="Entries of `cache/` that were read.")

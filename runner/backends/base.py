"""The interface between the host and a place where stages run."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar

from runner.backends.environments import Environment
from runner.contract.messages import SERVE_VARIABLE
from runner.hardware import Hardware

WORKER_ARGUMENTS = ["-m", "tasks.worker"]
OUTPUT = "output"
CODE = "code"
# The working folder inside a container.
WORKING_FOLDER = "/stage"
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Launch:
    """One stage process. It starts in a folder that holds `mounts`, read-only, and `output`."""

    environment: Environment
    mounts: dict[str, Path]
    output: Path
    hardware: Hardware
    memory: int | None = None
    # It is stopped after this long without progress; never, at 0.
    stall_seconds: float = 0
    # Where several share the output: the folder of this one's log, and whether they share cores too.
    shard: str = ""
    shares_cores: bool = False


@dataclass(frozen=True)
class Exit:
    code: int
    out_of_memory: bool = False


class Process(ABC):
    @abstractmethod
    def send(self, line: str) -> None:
        """Write a line to its standard input."""

    @abstractmethod
    def lines(self) -> Iterator[bytes]:
        """Its standard output, line by line, until it ends."""

    @abstractmethod
    def wait(self) -> Exit: ...

    @abstractmethod
    def stop(self) -> None:
        """End it and all that it started, and leave nothing behind."""


class Backend(ABC):
    name: ClassVar[str]

    @abstractmethod
    def identity(self, environment: Environment) -> str:
        """Changes whenever the environment's content does. Known before it is built."""

    @abstractmethod
    def is_built(self, environment: Environment) -> bool: ...

    @abstractmethod
    def build(self, environment: Environment) -> None: ...

    @abstractmethod
    def prune(self, keep: list[Environment]) -> list[str]:
        """Remove the environments that we built, except `keep`. Returns their names."""

    @abstractmethod
    def start(self, launch: Launch, request: str, log: BinaryIO) -> Process:
        """Start the worker on its first request. Its standard error goes to `log`."""

    def follows_lock(self, environment: Environment) -> bool:
        return environment.image is None


def stage_variables(launch: Launch, working_folder: str, scratch: str) -> dict[str, str]:
    """The same on every backend: a home of its own, Hub clients offline, and our code on the path."""
    threads = {name: os.environ[name] for name in THREAD_COUNTS if name in os.environ}
    # Stages side by side keep their thread count, on which sums depend, and give up the cores while they wait.
    if launch.shares_cores:
        threads["OMP_WAIT_POLICY"] = "PASSIVE"
    return threads | {
        SERVE_VARIABLE: "1",
        "HOME": scratch,
        "TMPDIR": scratch,
        "USER": "runner",
        "LANG": "C.UTF-8",
        "PYTHONPATH": f"{working_folder}/{CODE}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        # Keep freed tensors in glibc's heap: mapping fresh pages for each one costs a CPU dearly.
        "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    }

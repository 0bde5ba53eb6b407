"""Expected failures. Each has a cause, a remedy and an exit code, and prints without a traceback."""

from collections.abc import Collection
from typing import ClassVar, Literal

FailureKind = Literal["input", "integrity", "resource"]


class RunnerError(Exception):
    kind: ClassVar[FailureKind]
    exit_code: ClassVar[int]

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class InputError(RunnerError):
    """An option, manifest, path or file is wrong."""

    kind = "input"
    exit_code = 2


class IntegrityError(RunnerError):
    """A digest check or a guard refused."""

    kind = "integrity"
    exit_code = 3


class ResourceError(RunnerError):
    """The engine, a GPU, the disk, the network or a worker failed."""

    kind = "resource"
    exit_code = 4


ERRORS = {error.kind: error for error in (InputError, IntegrityError, ResourceError)}


def disk_full() -> ResourceError:
    return ResourceError("The disk is full.", "Free some space, and run the same command to resume.")


def all_at_once(errors: Collection[ResourceError]) -> ResourceError:
    causes, remedies = dict.fromkeys(e.cause for e in errors), dict.fromkeys(e.remedy for e in errors)
    return ResourceError(" ".join(causes), " ".join(remedies))


def some_of(names: Collection[str], limit: int = 8) -> str:
    """Names for a message: the first few, and how many more there are."""
    shown = ", ".join(list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"

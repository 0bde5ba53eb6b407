"""The options that commands share, defined once for the shell and for Python.

This module loads for `runner --help`, so it imports nothing heavy at the top.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from runner.contract.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from pydantic import ValidationError

Group = TypeVar("Group", bound="DataclassInstance")


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    variable: str | None = None
    least: float | None = None
    most: float | None = None

    def check(self, name: str, value: Any) -> None:
        low, high = self.least, self.most
        if value is None or ((low is None or value >= low) and (high is None or value <= high)):
            return
        allowed = f"at least {low:g}" if high is None else f"from {low or 0:g} to {high:g}"
        raise InputError(f"{flag_name(name)} cannot be {value}.", f"Give a value {allowed}.")


@dataclass(frozen=True)
class Building:
    """Which backend runs stages, and how its environments are built."""

    backend: Annotated[
        Literal["docker", "local", "apptainer"] | None,
        Flag("Default: docker where an engine answers, else local.", variable="RUNNER_BACKEND"),
    ] = None
    torch_backend: Annotated[
        str | None, Flag("Another build of the locked torch: cpu, cu126, ...", "NAME", "RUNNER_TORCH_BACKEND")
    ] = None
    base_image: Annotated[str, Flag("The Debian image that ours start from.", "IMAGE", "RUNNER_BASE_IMAGE")] = (
        "debian:bookworm-slim"
    )
    build_network: Annotated[
        str | None, Flag("Docker network for builds, such as host.", "NAME", "RUNNER_BUILD_NETWORK")
    ] = None
    ca_cert: Annotated[
        Path | None, Flag("CA bundle for builds. It stays out of the image.", "FILE", "RUNNER_CA_CERT")
    ] = None


@dataclass(frozen=True)
class Fetching:
    """Where assets come from."""

    asset: Annotated[list[str] | None, Flag("Use this file or folder as an asset.", "NAME=PATH")] = None
    offline: Annotated[bool, Flag("Download and build nothing.", variable="RUNNER_OFFLINE")] = False
    lock: Annotated[Path, Flag("Records what unpinned assets resolved to.", "FILE", "RUNNER_LOCK")] = Path(
        "runner.lock"
    )


@dataclass(frozen=True)
class Setup(Building, Fetching):
    """Where work runs. None of it is part of a protocol."""

    device: Annotated[str, Flag("auto, cpu, cuda, cuda:N or mps.", "DEVICE", "RUNNER_DEVICE")] = "auto"
    python: Annotated[list[str] | None, Flag("Run stages with this interpreter (local backend).", "[ENV=]PATH")] = None
    memory: Annotated[str | None, Flag("Memory limit of a container or Slurm job, such as 16g.", "SIZE")] = None
    no_cache: Annotated[bool, Flag("Neither read nor keep cached features and results.")] = False
    stall_timeout: Annotated[
        float | None,
        Flag("Stop a stage after this long without progress; 0: never. Default: 3600.", "SECONDS", least=0),
    ] = None


@dataclass(frozen=True)
class Spreading:
    """Over how many devices `run` and `score` work, and whose. The numbers do not depend on it."""

    gpus: Annotated[str | None, Flag("A stage process on each of these GPUs.", "all|0,1", "RUNNER_GPUS")] = None
    shards: Annotated[int | None, Flag("How many stage processes, or jobs.", "N", least=1, most=1024)] = None
    executor: Annotated[
        Literal["here", "slurm"], Flag("slurm: each stage process is a job.", variable="RUNNER_EXECUTOR")
    ] = "here"
    slurm_partition: Annotated[str | None, Flag("Default: the cluster's.", "NAME", "RUNNER_SLURM_PARTITION")] = None
    slurm_account: Annotated[str | None, Flag("The account to charge.", "NAME", "RUNNER_SLURM_ACCOUNT")] = None
    slurm_time: Annotated[
        str, Flag("Minutes or [D-]HH:MM:SS. A job that reaches it is requeued.", "TIME", "RUNNER_SLURM_TIME")
    ] = "60"
    slurm_option: Annotated[list[str] | None, Flag("Any other option of sbatch.", "NAME=VALUE")] = None


@dataclass(frozen=True)
class Scoring:
    """What is measured, and how."""

    metrics: Annotated[str | None, Flag("Comma-separated: from `runner metrics`, or your Python files.", "NAMES")] = (
        None
    )
    fid_protocol: Annotated[
        Literal["pytorch-fid", "torch-fidelity", "torchmetrics", "clean"],
        Flag("Whose preprocessing feeds Inception."),
    ] = "pytorch-fid"
    precision: Annotated[
        Literal["auto", "exact"], Flag("exact: float32 scorers, and the library's own sampling loop.")
    ] = "auto"
    curve_at: Annotated[str | None, Flag("Also report at these counts, or `auto`.", "N,N,...")] = None
    decode: Annotated[
        Literal["viewer", "pillow"], Flag("pillow: the older tools' pixels (no EXIF turn, alpha dropped).")
    ] = "viewer"
    stretch: Annotated[str | None, Flag("Map float or deep data to bytes: percentile, or LOW:HIGH.", "RULE")] = None
    bands: Annotated[str | None, Flag("One or three bands of multi-band data, from 1.", "R,G,B")] = None
    max_dropped: Annotated[float, Flag("Share of a set that may be unreadable.", "SHARE", least=0, most=1)] = 0.01
    max_blank: Annotated[float, Flag("Share of generated images that may be one colour.", "SHARE", least=0, most=1)] = (
        0.01
    )
    batch_size: Annotated[int | None, Flag("Images in a batch. Default: by device.", "N", least=1)] = None
    workers: Annotated[int | None, Flag("Decoding processes. Default: by cores.", "N", least=1, most=256)] = None


@dataclass(frozen=True)
class Generating:
    """What `run` generates, whatever the task."""

    model: Annotated[
        str | None, Flag("A Hub id (org/name[@revision][:file]), folder, checkpoint or Python file.", "MODEL")
    ] = None
    prompts: Annotated[str | None, Flag("builtin, mjhq-30k, coco-30k, or your file.", "SET")] = None
    images: Annotated[Path | None, Flag("Score these finished images instead of generating.", "PATH")] = None
    reference: Annotated[Path | None, Flag("Reference images or statistics.", "PATH")] = None
    samples: Annotated[int | None, Flag("How many prompts or images to take.", "N", least=1, most=1e7)] = None
    seed: Annotated[int, Flag("With a sample's id, it decides that sample's noise.", "N", least=0)] = 0
    seeds_per_prompt: Annotated[int, Flag("Images for each prompt.", "N", least=1, most=1000)] = 1
    compile: Annotated[
        Literal["auto", "on", "off"], Flag("torch.compile. auto: on a GPU, where the run is long enough.")
    ] = "auto"
    max_nonfinite: Annotated[int, Flag("Samples with NaN to list and pass over.", "N", least=0)] = 0
    keep_images: Annotated[int | None, Flag("Keep only the first N images once scored.", "N", least=0)] = None


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def invalid(error: "ValidationError", name_of: Callable[[str], str] = str) -> str:
    """All of a validation's problems, each with its field and value."""
    return "; ".join(
        f"{name_of('.'.join(map(str, problem['loc'])))}: {problem['msg']}"
        + ("" if isinstance(problem["input"], dict) else f" (got {str(problem['input'])[:60]!r})")
        for problem in error.errors()
    )


def take(group: type[Group], given: dict[str, Any]) -> Group:
    """Remove a group's options from `given`, and check them."""
    from pydantic import TypeAdapter, ValidationError

    values: dict[str, Any] = {}
    flags = {field.name: flag_of(field.type) for field in fields(group)}
    for name, flag in flags.items():
        if (value := given.pop(name, None)) is not None:
            values[name] = as_typed(name, value)
        elif flag.variable and os.environ.get(flag.variable):
            values[name] = os.environ[flag.variable]
    try:
        options: Group = TypeAdapter(group).validate_python(values)
    except ValidationError as error:
        raise InputError(f"Wrong options. {invalid(error, flag_name)}.", "See --help.") from None
    for name, flag in flags.items():
        flag.check(name, getattr(options, name))
    return options


def refuse_unknown(left_over: dict[str, Any]) -> None:
    if left_over:
        raise InputError(f"There is no option {', '.join(map(flag_name, left_over))}.", "See --help.")


def flag_of(annotation: Any) -> Flag:
    flag: Flag = annotation.__metadata__[0]
    return flag


def as_typed(name: str, value: Any) -> Any:
    """Python callers may give lists, mappings and paths where the shell gives text."""
    if name in ("gpus", "slurm_time") and isinstance(value, int):
        return str(value)
    if name in ("asset", "python", "slurm_option"):
        if isinstance(value, Mapping):
            return [f"{key}={path}" for key, path in value.items()]
        return [str(value)] if isinstance(value, str | Path) else value
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (":" if name == "stretch" else ",").join(map(str, value))
    return str(value) if isinstance(value, Path) else value


def byte_size(text: str, flag: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise InputError(f"{flag} {text!r} is not a size.", "Write it like 500MB, 16g or 20GiB.") from None

"""A task's own options: from its manifest to checked values."""

from dataclasses import dataclass, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from runner.catalog.models import Option, Task
from runner.contract.errors import InputError
from runner.options import Flag, Generating, Scoring, Setup, Spreading, flag_name, take

TYPES = {"int": int, "float": float, "str": str, "bool": bool, "path": str, "asset": str, "clock": str}
METAVARS = {"int": "N", "float": "X", "str": "TEXT", "path": "PATH", "asset": "PATH|ID", "clock": "NAME|FILE"}
RESERVED = {"task", "output", "json", "help", "dry_run", "export_samples", "adapter", "no_worse_within"}


@dataclass(frozen=True)
class SelfMeasuring:
    """In place of `Generating` and `Scoring`, for a task without images."""

    model: Annotated[str | None, Flag("A checkpoint, or an adapter's Python file.", "MODEL")] = None
    samples: Annotated[int | None, Flag("How many examples, evenly spread. Default: all.", "N", least=1)] = None
    seed: Annotated[int, Flag("With an example's id, it decides that example's noise.", "N", least=0)] = 0
    metrics: Annotated[str | None, Flag("Comma-separated. Default: all of the task's.", "NAMES")] = None
    batch_size: Annotated[int | None, Flag("Examples in a batch, each with all its members.", "N", least=1)] = None


def option_group(task: Task) -> Any:
    """The options as a dataclass like those of `runner.options`, so that the same code serves them."""
    shared = RESERVED | {field.name for group in (Setup, Spreading, Scoring, Generating) for field in fields(group)}
    if taken := shared & task.options.keys():
        raise InputError(f"The manifest defines {', '.join(sorted(taken))}, which every task has.", "Rename it.")
    members = [(name, _annotation(option), option.default) for name, option in task.options.items()]
    try:
        return make_dataclass("TaskOptions", members, frozen=True)
    except TypeError as error:
        raise InputError(f"The manifest has an option that cannot be a flag: {error}.", "Rename it.") from None


def _annotation(option: Option) -> Any:
    kind: Any = Literal[tuple(option.choices)] if option.choices else TYPES[option.type]
    metavar = None if option.choices else METAVARS.get(option.type)
    flag = Flag(option.help, metavar, least=option.least, most=option.most)
    return Annotated[kind | None if option.default is None else kind, flag]


def take_task_options(task: Task, given: dict[str, Any]) -> dict[str, Any]:
    for name, option in task.options.items():
        value = option.default if given.get(name) is None else given[name]
        given[name] = str(value) if isinstance(value, Path) else value
    values: dict[str, Any] = vars(take(option_group(task), given))
    for name, option in task.options.items():
        if values[name] != values[name] or values[name] in (float("inf"), float("-inf")):
            raise InputError(f"{flag_name(name)} cannot be {values[name]}.", "Give a number.")
        if option.multiple_of and values[name] and values[name] % option.multiple_of:
            raise InputError(
                f"{flag_name(name)} cannot be {values[name]}.", f"Give a multiple of {option.multiple_of}."
            )
    return values

"""Which runtime serves which task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.genode.bezier import BEZIER_PROTOCOL, BezierRuntime
from runner.genode.files import Fields, checked, read_object
from runner.genode.native import NativeRuntime
from runner.genode.objectives import FORECAST_TASKS, IMAGE_TASKS, MOLECULE_TASKS
from runner.genode.pixels import WithObjective
from runner.genode.runtime import Runtime
from runner.genode.sequences import ForecastRuntime, MoleculeRuntime
from runner.genode.text import TextRuntime


def _by_objective(config: dict[str, Any], path: Path) -> Runtime:
    is_bezier = checked(WithObjective, config, path).objective.get("protocol") == BEZIER_PROTOCOL
    return BezierRuntime(config, path) if is_bezier else NativeRuntime(config, path)


RUNTIMES: dict[str, Callable[[dict[str, Any], Path], Runtime]] = {
    **dict.fromkeys(FORECAST_TASKS, ForecastRuntime),
    **dict.fromkeys(MOLECULE_TASKS, MoleculeRuntime),
    **dict.fromkeys(IMAGE_TASKS, _by_objective),
    **dict.fromkeys(("sana", "sd15"), TextRuntime),
}


class Header(Fields):
    task: str
    device: str = "auto"


def open_runtime(path: Path) -> Runtime:
    config = read_object(path)
    if (task := checked(Header, config, path).task) not in RUNTIMES:
        raise InputError(f"{path}: there is no runtime for the task {task!r}.", f"There are: {', '.join(RUNTIMES)}.")
    return RUNTIMES[task](config, path)

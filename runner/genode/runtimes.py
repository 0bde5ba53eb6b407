"""Which runtime serves which task."""

from pathlib import Path

from runner.contract.errors import InputError
from runner.genode.files import Fields, checked, read_object
from runner.genode.objectives import FORECAST_TASKS, MOLECULE_TASKS
from runner.genode.runtime import Runtime
from runner.genode.sequences import ForecastRuntime, MoleculeRuntime

RUNTIMES: dict[str, type[Runtime]] = {
    **dict.fromkeys(FORECAST_TASKS, ForecastRuntime),
    **dict.fromkeys(MOLECULE_TASKS, MoleculeRuntime),
}


class Header(Fields):
    task: str
    device: str = "auto"


def open_runtime(path: Path) -> Runtime:
    config = read_object(path)
    if (task := checked(Header, config, path).task) not in RUNTIMES:
        raise InputError(f"{path}: there is no runtime for the task {task!r}.", f"There are: {', '.join(RUNTIMES)}.")
    return RUNTIMES[task](config, path)

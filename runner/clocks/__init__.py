"""Clocks: where a solver's steps fall, as progress runs from 0 (noise) to 1 (data)."""

from pathlib import Path
from typing import Any, Protocol, TypedDict

from runner.clocks.density import checked_mass, density_to_grid
from runner.clocks.files import DensityFile
from runner.clocks.reference import NAMES, reference_mass
from runner.clocks.solvers import canonical_solver, step_count
from runner.contract.errors import InputError


class Clock(TypedDict):
    density_mass: list[float]
    time_grid: list[float]


class Densities(Protocol):
    def mass(self, solver: str, nfe: int, context_id: str | None = None) -> Any: ...


class Named:
    def __init__(self, name: str) -> None:
        self.name = name

    def mass(self, solver: str, nfe: int, context_id: str | None = None) -> tuple[float, ...]:
        return reference_mass(self.name, step_count(solver, nfe))


def open_densities(name_or_file: str | Path) -> Densities:
    if (name := str(name_or_file).strip().lower()) in NAMES:
        return Named(name)
    if not (path := Path(name_or_file).expanduser()).is_file():
        raise InputError(
            f"There is no clock or density file {str(name_or_file)!r}.", f"Give a file, or one of: {', '.join(NAMES)}."
        )
    return DensityFile(path)


def clock_from_mass(values: Any, solver: str, nfe: int) -> Clock:
    mass = checked_mass(values)
    return {"density_mass": mass.tolist(), "time_grid": density_to_grid(mass, step_count(solver, nfe))}


def load_clock(name_or_file: str | Path, nfe: int, solver: str = "euler") -> Clock:
    solver = canonical_solver(solver)
    return clock_from_mass(open_densities(name_or_file).mass(solver, nfe), solver, nfe)


def time_grid(name_or_file: str | Path, nfe: int, solver: str = "euler") -> list[float]:
    return load_clock(name_or_file, nfe, solver)["time_grid"]


def names_of(grid: list[float]) -> list[str]:
    """A protocol holds a clock's grid. These named clocks give it."""

    def gives_it(name: str) -> bool:
        try:
            return time_grid(name, len(grid) - 1) == grid
        except InputError:
            return False

    return list(filter(gives_it, NAMES))

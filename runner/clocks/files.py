"""Density files: 64 numbers, or entries that say which context, solver and NFE they are for."""

import io
import json
import re
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from runner.clocks.density import BINS, Vector, checked_mass
from runner.clocks.solvers import canonical_solver
from runner.contract.errors import InputError
from runner.contract.measurements import naming

MAX_FILE_BYTES = 256 << 20
SELECTORS = {"context_id": str, "solver": str, "nfe": int}
FORMS = f'Give {BINS} numbers as text, JSON or .npy, or JSON objects with "density_mass". See docs/clocks.md.'


class DensityFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._masses: dict[tuple[Any, ...], Vector] = {}
        for number, entry in enumerate(entries := _read_entries(path), 1):
            with naming(f"{path}, entry {number}" if len(entries) > 1 else path):
                self._add(entry)

    def _add(self, entry: Any) -> None:
        if not isinstance(entry, dict) or "density_mass" not in entry:
            raise InputError("It has no density_mass.", FORMS)
        context_id, solver, nfe = (entry.get(field) for field in SELECTORS)
        for field, kind in SELECTORS.items():
            if entry.get(field) is not None and type(entry[field]) is not kind:
                raise InputError(f"{field} cannot be {entry[field]!r}.", "Give nfe as an integer, the others as text.")
        if (key := (context_id, solver and canonical_solver(solver), nfe)) in self._masses:
            raise InputError("An earlier entry has the same context_id, solver and nfe.", "Keep one of them.")
        self._masses[key] = checked_mass(entry["density_mass"])

    def mass(self, solver: str, nfe: int, context_id: str | None = None) -> Vector:
        """An entry that names the context comes first, then one that names the solver, then the NFE."""
        for key in product((context_id, None), (solver, None), (nfe, None)):
            if key in self._masses:
                return self._masses[key]
        context = f" and context_id {context_id!r}" if context_id else ""
        raise InputError(
            f"{self._path} has no density for solver {solver}, nfe {nfe}{context}.",
            "Add an entry. One that leaves out context_id, solver or nfe holds for all of them.",
        )


def _read_entries(path: Path) -> list[Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 256 MB, so it is no density file.", FORMS)
    data = path.read_bytes()
    try:
        if path.suffix.lower() == ".npy":
            return [{"density_mass": np.lib.format.read_array(io.BytesIO(data)).squeeze()}]
        found = _parse(data.decode(json.detect_encoding(data)).strip())
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not a density file: {str(error)[:200]}.", FORMS) from None
    if isinstance(found, dict):
        return [found]
    return list(found) if any(isinstance(entry, dict) for entry in found) else [{"density_mass": found}]


def _parse(text: str) -> Any:
    if not text.startswith(("[", "{")):
        return [float(word.strip('"')) for word in re.findall(r"[^\s,;]+", re.sub(r"#[^\r\n]*", "", text))]
    lines = [line for line in text.splitlines() if line.strip()]
    is_json_lines = all(line.lstrip().startswith("{") for line in lines)
    return list(map(json.loads, lines)) if is_json_lines else json.loads(text)

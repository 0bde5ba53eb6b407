"""One molecule's trajectories: from XYZ files, or the validation split of GenODE's processed folder."""

import json
import zipfile
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from runner.contract.errors import InputError
from tasks.sequences import Floats
from tasks.sequences.files import Lines, text_files

ARRAYS_NAME = "molecule_3d_dataset.npz"
METADATA_NAME = "molecule_3d_metadata.json"
XYZ_FORMAT = "A frame is a line with the atom count, a comment line, and `symbol x y z` for each atom."


@dataclass(frozen=True)
class Trajectory:
    id: str
    symbols: tuple[str, ...]
    frames: Floats


def read_trajectories(folder: Path, expected: dict[str, str | None]) -> list[Trajectory]:
    """`expected` is what a processed folder's metadata must say."""
    if (folder / ARRAYS_NAME).exists():
        found = _read_processed(folder, expected)
    else:
        found = [read_xyz(name, lines) for name, lines in text_files(folder, ".xyz")]
    for trajectory in found:
        if trajectory.symbols != found[0].symbols:
            raise InputError(
                f"{trajectory.id} and {found[0].id} have different atoms.", "Give one molecule, its atoms in one order."
            )
        if not np.isfinite(trajectory.frames).all():
            raise InputError(f"The coords of trajectory {trajectory.id} are not finite.", "Correct or remove it.")
    return found


def read_xyz(name: str, lines: Lines) -> Trajectory:
    symbols: tuple[str, ...] = ()
    frames = []
    for number, line in lines:
        if not line:
            continue
        try:
            count = int(line)
            atoms = [text.split() for _, text in islice(lines, 1, count + 1)]
            frame = np.array([(float(x), float(y), float(z)) for _, x, y, z, *_ in atoms], np.float32)
            if not 0 < count == len(atoms):
                raise ValueError(f"it declares {count} atoms and has {len(atoms)}")
        except ValueError as error:
            raise InputError(f"{name}, the frame at line {number}: {str(error)[:80]}.", XYZ_FORMAT) from None
        listed = tuple(atom[0].capitalize() for atom in atoms)
        if listed != (symbols := symbols or listed):
            raise InputError(f"{name}, the frame at line {number}: its atoms differ from the first's.", XYZ_FORMAT)
        frames.append(frame)
    if not frames:
        raise InputError(f"{name} has no frames.", XYZ_FORMAT)
    return Trajectory(name, symbols, np.stack(frames))


def _read_processed(folder: Path, expected: dict[str, str | None]) -> list[Trajectory]:
    remedy = "Point processed_dir at the folder that GenODE prepared for this task and stratum."
    try:
        metadata = json.loads((folder / METADATA_NAME).read_bytes())
        wanted = set(metadata["split_trajectory_ids"]["val"])
        with np.load(folder / ARRAYS_NAME) as arrays:
            coords, ids = arrays["coords"].astype(np.float32), arrays["trajectory_ids"]
            symbols = tuple(map(str, arrays["atom_symbols"]))
            segments = {span: int(ids[span[0]]) for span in pairwise([0, *arrays["segment_ends"].tolist()])}
        if coords.shape[1:] != (len(symbols), 3):
            raise ValueError(f"coords has the shape {coords.shape}, for {len(symbols)} atom_symbols")
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"The processed data cannot be read: {type(error).__name__}: {error}.", remedy) from None
    for field, value in expected.items():
        if value and str(metadata.get(field)).lower() != value.lower():
            raise InputError(f"{METADATA_NAME} has the {field} {metadata.get(field)!r}, not {value!r}.", remedy)
    if missing := wanted - set(segments.values()):
        raise InputError(f"split_trajectory_ids names trajectory {missing.pop()!r}, which the data lacks.", remedy)
    return [Trajectory(str(id), symbols, coords[slice(*span)]) for span, id in segments.items() if id in wanted]

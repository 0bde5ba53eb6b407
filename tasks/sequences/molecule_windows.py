"""A molecule in the model's frame of reference: alignment, features and the checkpoint's statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations
from typing import Any, Self

import numpy as np

from runner.contract.errors import InputError
from runner.contract.measurements import tensor_digest
from tasks.sequences import Floats

FEATURES_PER_ATOM = 11
# Atomic number and mass.
ELEMENTS = {
    "H": (1, 1.008),
    "B": (5, 10.81),
    "C": (6, 12.011),
    "N": (7, 14.007),
    "O": (8, 15.999),
    "F": (9, 18.998),
    "Si": (14, 28.085),
    "P": (15, 30.974),
    "S": (16, 32.06),
    "Cl": (17, 35.45),
    "Br": (35, 79.904),
    "I": (53, 126.904),
}


@dataclass(frozen=True)
class Statistics:
    reference_coords: Floats
    target_mean: Floats
    target_std: Floats
    context_mean: Floats
    context_std: Floats

    @classmethod
    def checked(cls, given: Mapping[str, Any] | None, atoms: int) -> Self:
        remedy = "Give a model that was trained on this molecule, with the statistics of its training."
        shapes = {"reference": (atoms, 3), "target": (3 * atoms,), "context": (FEATURES_PER_ATOM * atoms,)}
        arrays = {}
        for name in (field.name for field in fields(cls)):
            if not given or name not in given:
                raise InputError(f"The model has no molecule_stats.{name}.", remedy)
            values = arrays[name] = np.asarray(given[name], np.float32)
            if values.shape != shapes[name.split("_")[0]]:
                raise InputError(f"molecule_stats.{name} is {values.shape}, and the data has {atoms} atoms.", remedy)
            if not np.isfinite(values).all() or (name.endswith("std") and values.min() <= 0):
                raise InputError(f"molecule_stats.{name} holds a value that it cannot have.", remedy)
        return cls(**arrays)


def best_rotation(moving: np.ndarray, fixed: np.ndarray) -> Floats:
    """Kabsch: the proper rotation that, multiplied from the right, fits centred points to others."""
    left, _, right = np.linalg.svd(moving.astype(np.float64).T @ fixed.astype(np.float64))
    handedness = np.diag([1.0, 1.0, 1.0 if np.linalg.det(left @ right) >= 0 else -1.0])
    return (left @ handedness @ right).astype(np.float32)


def aligned(frames: Floats, history_len: int, reference: Floats) -> Floats:
    """All frames, moved as one so that the last observed fits the reference."""
    centred = frames - frames[history_len - 1].mean(axis=0)
    return centred @ best_rotation(centred[history_len - 1], reference - reference.mean(axis=0))


def atom_constants(symbols: Sequence[str]) -> Floats:
    if unknown := sorted(set(symbols) - ELEMENTS.keys()):
        raise InputError(f"atom_symbols holds {unknown[0]!r}.", f"The features are defined for {', '.join(ELEMENTS)}.")
    return np.array([(ELEMENTS[symbol][0] / 100, ELEMENTS[symbol][1] / 12.011) for symbol in symbols], np.float32)


def frame_features(frames: Floats, constants: Floats) -> Floats:
    """From [..., frames, atoms, 3] to [..., frames, 11 × atoms]."""
    features = np.zeros((*frames.shape[:-1], FEATURES_PER_ATOM), np.float32)
    features[..., :3] = frames
    features[..., 1:, :, 3:6] = np.diff(frames, axis=-3)
    features[..., 2:, :, 6:9] = np.diff(frames, 2, axis=-3)
    features[..., 9:] = constants
    return features.reshape(*frames.shape[:-2], -1)


def step_seed(member_seed: int, step: int) -> int:
    return int(np.random.SeedSequence([member_seed, step]).generate_state(1)[0])


def feature_map(reference: Floats) -> dict[str, Any]:
    """GenODE's description of the reference geometry, which each of its rows repeats."""
    points = reference.astype(np.float64)
    first, second = np.triu_indices(len(points), 1)
    length = float(np.sqrt(np.square(points[first] - points[second]).sum(axis=1).mean()))
    for i, j, k in combinations(range(len(points)), 3):
        if np.linalg.norm(np.cross(points[j] - points[i], points[k] - points[i])) > 1e-10 * length**2:
            return {
                "atom_count": len(points),
                "anchor_triangle": [i, j, k],
                "length_scale": length,
                "reference_sha256": tensor_digest(points),
                "version": "indexed_trajectory_geometry_v1",
            }
    raise InputError("reference_coords lie on one line, so they have no molecule_feature_map.", "Use `runner run`.")

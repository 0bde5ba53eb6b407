"""The metrics of forecasts and of molecule rollouts, as GenODE 1.0.0 defines them."""

import numpy as np

from tasks.sequences import Floats
from tasks.sequences.molecule_windows import best_rotation


def forecast_metrics(samples: Floats, truth: Floats, mase_scale: float) -> dict[str, float]:
    """`samples` is [members, horizon]. CRPS is the plain estimator, and MASE is that of the ensemble's mean."""
    members, exact = samples.astype(np.float64), truth.astype(np.float64)
    spread = np.abs(members[:, None] - members).mean(axis=(0, 1))
    return {
        "crps": float(np.mean(np.abs(members - exact).mean(axis=0) - 0.5 * spread)),
        "mase": float(np.abs(samples.mean(axis=0) - exact).mean() / mase_scale),
    }


def molecule_metrics(rollouts: Floats, truth: Floats, observed: Floats) -> dict[str, float]:
    """`rollouts` is [members, steps, atoms, 3]. `observed` holds at least the two frames before them."""
    lead_in = np.broadcast_to(observed[-2:], (len(rollouts), 2, *truth.shape[1:]))
    paths = [np.concatenate([lead_in, future], axis=1) for future in np.broadcast_arrays(rollouts, truth)]
    speed = _gaps_by_step(*(np.diff(path[:, 1:], axis=1) for path in paths))
    acceleration = _gaps_by_step(*(np.diff(path, 2, axis=1) for path in paths))
    return {
        "kabsch_rmsd_3d": float(np.mean([_aligned_rmsd(rollout[0], truth[0]) for rollout in rollouts])),
        "ensemble_velocity_norm_w1": float(speed[0]),
        "ensemble_acceleration_norm_w1": float(acceleration[0]),
        "rollout_velocity_norm_w1": float(speed.mean()),
        "rollout_acceleration_norm_w1": float(acceleration.mean()),
    }


def _gaps_by_step(generated: Floats, true: Floats) -> np.ndarray:
    """At each step, the Wasserstein distance between the vectors' lengths, pooled over members and atoms."""
    lengths = (np.linalg.norm(vectors, axis=-1).swapaxes(0, 1) for vectors in (generated, true))
    ours, theirs = (np.sort(pool.reshape(len(pool), -1).astype(np.float64)) for pool in lengths)
    return np.abs(ours - theirs).mean(axis=1)


def _aligned_rmsd(generated: Floats, true: Floats) -> float:
    ours, theirs = (frame - frame.mean(axis=0, dtype=np.float64) for frame in (generated, true))
    return float(np.sqrt(np.square(ours @ best_rotation(ours, theirs) - theirs).sum(axis=1).mean()))

"""ODE solvers on a given time grid, whose progress u runs from 0 (noise) to 1 (data).

Stored anchors replay only if the arithmetic keeps its order, so do not regroup these expressions.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from runner.contract.errors import InputError, IntegrityError

# From a state and a time to a tensor like the state.
Field = Callable[[torch.Tensor, float], torch.Tensor]


class Counted:
    """A field that counts its network calls."""

    def __init__(self, field: Field) -> None:
        self._field, self.calls = field, 0

    def __call__(self, x: torch.Tensor, time: float) -> torch.Tensor:
        self.calls += 1
        return self._field(x, time)

    def require(self, nfe: int) -> None:
        if self.calls != nfe:
            raise IntegrityError(
                f"nfe is {nfe}, and the solver called the network {self.calls} times.",
                "The time_grid does not belong to this solver and nfe.",
            )


def solve_flow(velocity: Field, x: torch.Tensor, grid: Sequence[float], solver: str) -> torch.Tensor:
    """`dpmpp2m` is, despite its name, the variable-step Adams-Bashforth method of order 2."""
    _check(solver, ("euler", "heun", "midpoint_rk2", "dpmpp2m"))
    previous: tuple[torch.Tensor, float] | None = None
    for start, stop in pairwise(grid):
        step, slope = stop - start, velocity(x, start)
        if solver == "heun":
            x = x + step * 0.5 * (slope + velocity(x + step * slope, stop))
        elif solver == "midpoint_rk2":
            x = x + step * velocity(x + 0.5 * step * slope, start + 0.5 * step)
        elif solver == "dpmpp2m" and previous:
            x = x + step * _extrapolated(slope, previous[0], step / max(previous[1], 1e-12))
        else:
            x = x + step * slope
        previous = slope, step
    return x


def solve_vp(
    noise_prediction: Field, x: torch.Tensor, grid: Sequence[float], alphas_cumprod: Any, solver: str
) -> torch.Tensor:
    """A variance-preserving diffusion, from its last training timestep to its first, with no final denoising.

    `noise_prediction` gets a fractional timestep. diffusers' networks may truncate a Python number: pass it
    on as a float tensor.
    """
    _check(solver, ("ddim", "ipndm", "ipndm_v"))
    timesteps, alphas = vp_schedule(grid, alphas_cumprod)
    steps = np.diff(np.sqrt(1 - np.square(alphas)) / alphas).tolist()
    previous = None
    for index, step in enumerate(steps):
        estimate = noise = noise_prediction(x, timesteps[index])
        if previous is not None and solver != "ddim":
            # Two nodes may share a float32 time. That step has no length, and tells nothing of the slope.
            last = steps[index - 1]
            estimate = _extrapolated(noise, previous, 1 if solver == "ipndm" else step / last if last else 0)
        x = alphas[index + 1] / alphas[index] * x + alphas[index + 1] * step * estimate
        previous = noise
    return x


def vp_schedule(grid: Sequence[float], alphas_cumprod: Any) -> tuple[list[float], list[float]]:
    """At each node: the fractional timestep, and alpha, whose logarithm is linear between timesteps."""
    log_alphas = 0.5 * np.log(torch.as_tensor(alphas_cumprod).cpu().double().numpy())
    count = len(log_alphas)
    times = (1 - (1 - 1 / count) * np.asarray(grid)).astype(np.float32).astype(np.float64)
    timesteps = (count * times - 1).clip(0)
    return timesteps.tolist(), np.exp(np.interp(timesteps, np.arange(count), log_alphas)).tolist()


def _extrapolated(current: torch.Tensor, previous: torch.Tensor, step_ratio: float) -> torch.Tensor:
    return (1 + 0.5 * step_ratio) * current - 0.5 * step_ratio * previous


def _check(solver: str, known: tuple[str, ...]) -> None:
    if solver not in known:
        raise InputError(f"The solver {solver!r} cannot drive this model.", f"Choose from: {', '.join(known)}.")

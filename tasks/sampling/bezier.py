"""A frozen BézierFlow transform (arXiv 2512.13255): a rectified flow, solved along a learned pair of Bézier curves.

Stored anchors depend on the rounding, so this keeps BézierFlow's float32 and its order of operations.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contract.errors import IntegrityError
from tasks.sampling.solvers import Counted, Field, solve_flow

DEGREE = 32
FLOOR = 1e-4
ENDS = (1e-4, 0.9999)
END_TOLERANCE = 1e-7
# Not RectifiedFlow's usual 999.
TIME_SCALE = 1000
RETRAIN = "Give a transform that BézierFlow trained for CIFAR-10's rectified flow."


class Step(NamedTuple):
    """The field at one node is growth·x + gain·network(x / scale, time)."""

    growth: Tensor
    gain: Tensor
    scale: Tensor
    time: float


class Transform(torch.nn.Module):
    def __init__(self, state: Mapping[str, Any]) -> None:
        """From `grid1` and `grid2`, or from `best_t_steps`, which is one after the other."""
        super().__init__()
        joined = state.get("best_t_steps")
        grids = (state.get("grid1"), state.get("grid2")) if joined is None else joined.tensor_split(2)
        logits = [state.get("scheduler_params", {}).get(name) for name in ("alpha_ctrl", "sigma_ctrl")]
        for name, values in zip(("grid1", "grid2", "alpha_ctrl", "sigma_ctrl"), (*grids, *logits), strict=True):
            if not isinstance(values, Tensor) or values.ndim != 1 or not values.isfinite().all():
                raise IntegrityError(f"The transform's {name} is missing, or is no finite vector.", RETRAIN)
            if name.endswith("ctrl") and len(values) != DEGREE:
                raise IntegrityError(f"The transform's {name} has {len(values)} values, not {DEGREE}.", RETRAIN)
            self.register_buffer(name, values.detach().float().clone())
        self.nfe = len(self.grid1) - 1
        for name, grid in (("grid1", self.grid1), ("grid2", self.grid2)):
            if not 1 <= self.nfe == len(grid) - 1 or not np.allclose(grid[[0, -1]].tolist(), ENDS, 0, END_TOLERANCE):
                raise IntegrityError(f"The transform's {name} is not NFE + 1 nodes from 0.0001 to 0.9999.", RETRAIN)
            gaps = torch.cat([grid.diff(), (TIME_SCALE * grid).diff()])
            if (gaps <= 0 if name == "grid1" else gaps < 0).any():
                raise IntegrityError(f"The transform's {name} does not increase.", RETRAIN)
        self.eval()

    def warped(self, clock: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Both learned grids, read at the clock's nodes. The uniform clock leaves them as they are."""
        nodes = np.linspace(0, 1, self.nfe + 1)
        first, second = (grid.new_tensor(np.interp(clock, nodes, grid.tolist())) for grid in (self.grid1, self.grid2))
        return first, second

    def curves(self, at: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Alpha and sigma, floored, and the slopes of the unfloored curves."""
        points = _rising(self.alpha_ctrl), 1 - _rising(self.sigma_ctrl)
        alpha, sigma = (_bezier(own, at).clamp_min(FLOOR) for own in points)
        alpha_slope, sigma_slope = (_bezier(DEGREE * own.diff(), at) for own in points)
        return alpha, sigma, alpha_slope, sigma_slope

    def steps(self, clock: Sequence[float]) -> tuple[list[float], list[Step]]:
        """The integration times, and the field at each but the last."""
        first, second = self.warped(clock)
        if (first.diff() <= 0).any():
            raise IntegrityError("time_grid puts two nodes of grid1 on one float32 value.", "Use a smoother clock.")
        steps = [self._step(*nodes) for nodes in zip(first[:-1, None], second[:-1, None], strict=True)]
        times = [step.time for step in steps]
        if times != sorted(times) or not all(0 < time < TIME_SCALE for time in times):
            raise IntegrityError(
                f"Under this time_grid the network's times fall, or leave 0 to {TIME_SCALE}: {times}.",
                "Use a smoother clock.",
            )
        return first.tolist(), steps

    def _step(self, node: Tensor, model_node: Tensor) -> Step:
        alpha, sigma, alpha_slope, sigma_slope = self.curves(node)
        time = _flow_time(alpha, sigma)
        signal, noise = time.clamp_min(FLOOR), (1 - time).clamp_min(FLOOR)
        pace = ((alpha_slope * sigma - alpha * sigma_slope) / sigma**2) / ((noise + signal) / noise**2)
        scale, scale_slope = sigma / noise, (noise * sigma_slope + sigma * pace) / noise**2
        model_time = _flow_time(*self.curves(model_node)[:2]) * TIME_SCALE
        return Step(scale_slope / scale, scale * pace, scale, model_time.item())


def solve_bezier(network: Field, x: Tensor, nodes: list[float], steps: list[Step], nfe: int) -> Tensor:
    counted, step_at = Counted(network), dict(zip(nodes, steps, strict=False))

    def velocity(state: Tensor, node: float) -> Tensor:
        step = step_at[node]
        return step.growth * state + step.gain * counted(state / step.scale, step.time)

    x = solve_flow(velocity, x, nodes, "euler")
    counted.require(nfe)
    return x


def _rising(logits: Tensor) -> Tensor:
    """Control points from 0 to 1."""
    sums = logits.softmax(0).cumsum(0)
    return torch.cat([sums.new_zeros(1), sums[:-1] / sums[-1], sums.new_ones(1)])


def _bezier(points: Tensor, at: Tensor) -> Tensor:
    rising = torch.arange(len(points)).to(points)
    falling, log_factorials = rising.flip(0), (rising + 1).lgamma()
    binomials = (log_factorials[-1] - log_factorials - log_factorials.flip(0)).exp()
    return (binomials * at[:, None] ** rising * (1 - at[:, None]) ** falling * points).sum(1)


def _flow_time(alpha: Tensor, sigma: Tensor) -> Tensor:
    """Where the straight flow has this ratio of signal to noise."""
    odds = (alpha.log() - sigma.log()).exp()
    return odds / (1 + odds)

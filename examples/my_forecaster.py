"""An adapter for a sequence model: a Gaussian forecast that decays from the last value.

runner run --task weather_daily --model examples/my_forecaster.py --data series.tsf
"""

from pathlib import Path

import numpy as np
import torch


class Forecaster(torch.nn.Module):  # type: ignore[misc]
    history_len, horizon, state_dim = 24, 8, 8

    def __init__(self, decay: float, spread: float) -> None:
        super().__init__()
        self.register_buffer("decays", decay ** torch.arange(1, self.horizon + 1))
        self.register_buffer("spread", torch.tensor(spread))

    def context(self, history: torch.Tensor) -> torch.Tensor:
        return history[:, -4:, 0]

    def velocity(self, x: torch.Tensor, u: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        """The exact flow from standard noise to that Gaussian."""
        mean = history[:, -1:, 0] * self.decays
        return mean + (u * self.spread**2 - (1 - u)) / ((1 - u) ** 2 + (u * self.spread) ** 2) * (x - u * mean)


def load(checkpoint: Path | None, device: torch.device) -> Forecaster:
    decay, spread = np.load(checkpoint).tolist() if checkpoint else (0.9, 0.6)
    model = Forecaster(decay, spread)
    model.to(device)
    return model

"""The frozen BézierFlow runtime."""

from typing import Any

import torch

from runner.contract.errors import IntegrityError
from tasks.frozen import module_fingerprint
from tasks.generators.bezier import BezierFlow
from tasks.paired import device_noise
from tasks.paired.pixels import PixelRuntime
from tasks.stage import Stage


class Bezier(PixelRuntime):
    def __init__(self, stage: Stage, options: dict[str, Any]) -> None:
        super().__init__(stage, options, "bezierflow")
        self._flow = BezierFlow(stage, self.device, options["nfe"], "bezier.scope.nfe")
        if (found := module_fingerprint(self._flow.network)) != options["ema_sha256"]:
            raise IntegrityError(
                f"bezier.ema_sha256 is not the fingerprint of the averaged weights, {found}.",
                "Give the checkpoint and checkouts that the rows were measured with.",
            )
        self.models |= {"backbone": self._flow.network, "transform": self._flow.transform}

    def context(self, row: dict[str, Any]) -> list[float]:
        return [0.0]

    def noise(self, seed: int) -> torch.Tensor:
        return device_noise(seed, self._flow.shape, self.device)

    def sample(self, noise: torch.Tensor, grid: list[float], row: dict[str, Any]) -> torch.Tensor:
        return self._flow.sample(noise, grid, row["nfe"])


load = Bezier

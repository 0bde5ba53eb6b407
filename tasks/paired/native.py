"""The native CIFAR-10 and ImageNet-64 runtime."""

from typing import Any

import numpy as np
import torch

from runner.contract.errors import IntegrityError
from runner.contract.measurements import tensor_digest
from tasks.generators.rfpp import Rfpp
from tasks.paired.pixels import PixelRuntime
from tasks.stage import Stage


def native_noise(seed: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Drawn as float32: rounding float64 draws would give other values."""
    return torch.from_numpy(np.random.Generator(np.random.PCG64(seed)).standard_normal(shape, np.float32))


class Native(PixelRuntime):
    def __init__(self, stage: Stage, options: dict[str, Any]) -> None:
        super().__init__(stage, options, "base")
        self._flow = Rfpp(stage, options["network"], self.device, options["epsilon"])
        self._table = table = self._flow.context_table()
        self._binding = {"context_table_sha256": tensor_digest(table), "context_shape": list(table.shape)}
        self.models["backbone"] = self._flow.network

    def context(self, row: dict[str, Any]) -> list[float]:
        for field, value in self._binding.items():
            if row["backbone_binding"].get(field) != value:
                raise IntegrityError(
                    f"backbone_binding.{field} is not that of the checkpoint's contexts, {value}.",
                    "Give the rows that were made for this checkpoint.",
                )
        return self._table[row.get("class_id") or 0].tolist()

    def noise(self, seed: int) -> torch.Tensor:
        return native_noise(seed, self._flow.shape).to(self.device)

    def sample(self, noise: torch.Tensor, grid: list[float], row: dict[str, Any]) -> torch.Tensor:
        return self._flow.sample(noise, [row.get("class_id") or 0], grid, row["nfe"])


load = Native

"""Metrics. A module has an extractor (`load`), arithmetic (`measure(evidence)`), or both."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner.contract.errors import InputError
from runner.digests import digest_bytes
from tasks.extraction.tables import DAMAGED
from tasks.stage import Cache, Stage

BLOCK_ROWS = 4096


class Features:
    """One set's rows, and their moments in float64. A statistics file may hold only the moments."""

    def __init__(self, rows: NDArray[Any] | None, device: torch.device, cache: Cache | None = None) -> None:
        self.rows, self._cache = rows, cache
        # Apple's GPU has no float64.
        self.device = torch.device("cpu") if device.type == "mps" else device

    @staticmethod
    def from_file(path: Path, device: torch.device) -> "Features":
        try:
            with np.load(path) as file:
                arrays = {key: file[key] for key in ("mu", "sigma", "feats") if key in file}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError("it holds NaN or infinity")
        except DAMAGED as error:
            raise InputError(f"The statistics file is damaged: {error}.", "Write or fetch it again.") from None
        features = Features(arrays.get("feats"), device)
        if "mu" in arrays:
            features.mean, features.covariance = (features.tensor(arrays[k]).double() for k in ("mu", "sigma"))
        return features

    def tensor(self, array: NDArray[Any] | None = None) -> torch.Tensor:
        return torch.as_tensor(self.rows if array is None else array, device=self.device)

    def blocks(self) -> Iterator[torch.Tensor]:
        assert self.rows is not None
        for start in range(0, len(self.rows), BLOCK_ROWS):
            yield self.tensor(self.rows[start : start + BLOCK_ROWS]).double()

    @cached_property
    def mean(self) -> torch.Tensor:
        assert self.rows is not None
        return self.tensor(self.rows.mean(0, dtype=np.float64))

    @cached_property
    def covariance(self) -> torch.Tensor:
        assert self.rows is not None
        if self._cache is None or len(self.rows) <= BLOCK_ROWS or self.device.type != "cpu":
            return self._scatter() / (len(self.rows) - 1)
        name = digest_bytes(np.ascontiguousarray(self.rows).data)[:32]
        if kept := self._cache.load("covariances", name):
            return self.tensor(np.frombuffer(kept).reshape(self.rows.shape[1], -1).copy())
        covariance = self._scatter() / (len(self.rows) - 1)
        self._cache.save("covariances", name, covariance.numpy().tobytes())
        return covariance

    @cached_property
    def factor(self) -> torch.Tensor:
        """B with BᵀB = covariance, and no more rows than it takes."""
        if self.rows is not None and len(self.rows) <= self.rows.shape[1]:
            return (self.tensor().double() - self.mean) / (len(self.rows) - 1) ** 0.5
        upper, failed = torch.linalg.cholesky_ex(self.covariance, upper=True)
        if not failed:
            return upper
        values, vectors = torch.linalg.eigh(self.covariance)
        kept = values >= values[-1] * torch.finfo(values.dtype).eps
        return (vectors[:, kept] * values[kept].clamp(min=0).sqrt()).T

    def _scatter(self) -> torch.Tensor:
        total = torch.zeros((len(self.mean),) * 2, dtype=torch.float64, device=self.device)
        for block in self.blocks():
            total += gram(block - self.mean)
        return total


def gram(rows: torch.Tensor) -> torch.Tensor:
    """rowsᵀ rows. On a CPU, NumPy sees that this is symmetric and does half the work."""
    if rows.device.type != "cpu":
        return rows.T @ rows
    array = rows.numpy()
    return torch.from_numpy(array.T @ array)


@dataclass(frozen=True)
class Evidence:
    # One for each of the metric's extractors.
    generated: list[Features]
    reference: Features | None
    options: dict[str, Any]
    # False for a curve point or a category, where only the value is used.
    detailed: bool
    stage: Stage
    assets: dict[str, str]
    # The requested metrics that have this module and these extractors: their options, and their notes on these rows.
    siblings: list[dict[str, Any]] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)

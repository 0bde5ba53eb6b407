"""What forecasts and molecules have in common: a backbone, examples, and a way from samples to metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from runner.contract.errors import IntegrityError
from tasks.device import open_device
from tasks.sampling.solvers import Counted, Field, solve_flow
from tasks.sequences import Floats, Window
from tasks.sequences.backbones import Adapter, Backbone, Checkpoint
from tasks.stage import Stage
from tasks.weights import SUFFIXES

Example = TypeVar("Example", bound=Window)
# From histories, and each one's member seeds, to final states [histories, members, state_dim].
Sampler = Callable[[Floats, Sequence[Sequence[int]]], Floats]


class Problem(ABC, Generic[Example]):
    count: int
    # The settings that decide the examples and metrics.
    resolved: dict[str, Any]

    def __init__(self, stage: Stage, options: dict[str, Any], prefix: str = "", *, fused: bool = False) -> None:
        """Its assets are `model`, `data` and, for an adapter, perhaps `checkpoint`; each after `prefix`."""
        device, model, checkpoint = open_device(stage), f"{prefix}model", f"{prefix}checkpoint"
        self.backbone: Backbone
        if adapter := options.get("adapter"):
            weights = stage.asset_file(checkpoint, *SUFFIXES).absolute() if checkpoint in stage.request.assets else None
            self.backbone = Adapter(stage.asset(model).absolute() / adapter, weights, device)
        else:
            self.backbone = Checkpoint(stage.asset_file(model, *SUFFIXES), device, fused=fused)
        self.data, self.options = stage.asset(f"{prefix}data"), options
        self.warnings: list[str] = []
        self.read()

    @abstractmethod
    def read(self) -> None:
        """Read the data, and refuse it if it does not fit the backbone."""

    @abstractmethod
    def window(self, index: int) -> Example: ...

    @abstractmethod
    def generate(self, windows: list[Example], seeds: list[list[int]], sample: Sampler) -> Floats:
        """Each window's ensemble, in the data's units."""

    @abstractmethod
    def score(self, window: Example, ensemble: Floats) -> dict[str, float]: ...

    def check_row(self, row: dict[str, Any]) -> None:
        """Refuse a GenODE row that describes another model."""

    def on_device(self, histories: Floats) -> torch.Tensor:
        return torch.tensor(histories, device=self.backbone.device)

    def measure(self, windows: list[Example], seeds: list[list[int]], sample: Sampler) -> list[dict[str, float]]:
        scores = []
        with np.errstate(all="ignore"):
            for window, ensemble in zip(windows, self.generate(windows, seeds, sample), strict=True):
                metrics = self.score(window, ensemble) if np.isfinite(ensemble).all() else {"": np.nan}
                if not np.isfinite(list(metrics.values())).all():
                    raise IntegrityError(
                        f"metrics cannot be computed for {window.id}: the model gave NaN or infinity.",
                        "Check the checkpoint, and try more steps.",
                    )
                scores.append(metrics)
        return scores


def draw_noise(seed: int, size: int, device: torch.device) -> torch.Tensor:
    """What torch's global generator gives after `manual_seed`."""
    return torch.randn(1, size, generator=torch.Generator(device).manual_seed(seed % 2**32), device=device)


def solve(field: Field, noise: torch.Tensor, grid: list[float], solver: str, nfe: int) -> Floats:
    counted = Counted(field)
    final = solve_flow(counted, noise, grid, solver)
    counted.require(nfe)
    return final.cpu().numpy()

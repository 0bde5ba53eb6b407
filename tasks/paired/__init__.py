"""The image runtimes of `tasks.measure`. Each image is made alone, so that no batch changes its rounding."""

from pathlib import Path

import torch

from runner.contract.errors import IntegrityError
from runner.contract.measurements import Measurement

OUTPUT = Path("output")


def artifact(measurement: Measurement, name: str) -> Path:
    return OUTPUT / measurement.folder / name


def device_noise(seed: int, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """GenODE draws it on the device, so a CPU and a GPU give different noise."""
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def require_finite(what: str, values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise IntegrityError(f"There is NaN or infinity in {what}.", "Check the weights and the clock.")
    return values

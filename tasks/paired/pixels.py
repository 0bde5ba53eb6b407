"""What the native and BézierFlow runtimes share: declared noise, retained images, and KID or LPIPS."""

import pickle
from abc import ABC, abstractmethod
from importlib import metadata
from typing import Any

import numpy as np
import torch

from runner.contract.errors import IntegrityError
from runner.contract.files import atomic
from runner.contract.measurements import Measurement, Outcome, tensor_digest
from tasks.device import open_device
from tasks.metrics.kid import block_estimate
from tasks.paired import OUTPUT, artifact, require_finite
from tasks.stage import Stage
from tasks.upstream import importing_from, unpickle
from tasks.weights import load_exactly, loading, read_tensors


def truncated_bytes(images: torch.Tensor) -> torch.Tensor:
    """EDM's conversion from [-1, 1], which does not round."""
    return (255 * ((images + 1) / 2)).clamp(0, 255).to(torch.uint8)


class Kid:
    name = "kid"

    def __init__(self, stage: Stage, objective: dict[str, Any], checkout: str) -> None:
        """NVIDIA's detector is a pickle that imports torch_utils and dnnlib, which the checkout supplies."""
        with loading("scorer"), importing_from(stage.asset(checkout)):
            self.network = unpickle(stage.asset_file("scorer"), objective["features"]["weights_sha256"], pickle.load)

    def __call__(self, images: torch.Tensor, reference: torch.Tensor) -> float:
        features = self.network(truncated_bytes(images), return_features=True)
        if features.shape[1:] != reference.shape[1:]:
            raise IntegrityError(
                f"The case's reference_features are {reference.shape[1]} wide, and the detector's {features.shape[1]}.",
                "Extract them with this detector.",
            )
        return block_estimate(require_finite("the detector's features", features).cpu(), reference)


class Lpips:
    name = "lpips"

    def __init__(self, stage: Stage, objective: dict[str, Any]) -> None:
        from tasks.metrics.lpips import without_weights

        if (installed := metadata.version("lpips")) != (wanted := objective["lpips"]["version"]):
            raise IntegrityError(
                f"objective.lpips.version is {wanted!r}, and the stage has {installed}.",
                "Give `python` an interpreter that has that version.",
            )
        self.network = without_weights("vgg")
        load_exactly(self.network, read_tensors(stage.asset_file("scorer"), "lpips_checkpoint"), "lpips_checkpoint")

    def __call__(self, images: torch.Tensor, target: torch.Tensor) -> float:
        if not 0 <= (distance := self.network(target.to(images.device), images).item()) < float("inf"):
            raise IntegrityError(f"metrics.lpips would be {distance}.", "Check lpips_checkpoint.")
        return distance


class PixelRuntime(ABC):
    def __init__(self, stage: Stage, options: dict[str, Any], checkout: str) -> None:
        self.device, objective = open_device(stage), options["objective"]
        self._metric = Lpips(stage, objective) if options["metric"] == "lpips" else Kid(stage, objective, checkout)
        self.models = {self._metric.name: self._metric.network.to(self.device).eval().requires_grad_(False)}

    @abstractmethod
    def context(self, row: dict[str, Any]) -> list[float]: ...

    @abstractmethod
    def noise(self, seed: int) -> torch.Tensor: ...

    @abstractmethod
    def sample(self, noise: torch.Tensor, grid: list[float], row: dict[str, Any]) -> torch.Tensor: ...

    def __call__(self, measurement: Measurement) -> Outcome:
        row, context = measurement.row, self.context(measurement.row)
        noises = [self.noise(seed) for seed in measurement.seeds]
        block = "target" if "target" in row else "sample_block"
        for seed, noise, declared in zip(measurement.seeds, noises, np.ravel(row[block]["noise_sha256"]), strict=True):
            if tensor_digest(noise) != declared:
                raise IntegrityError(
                    f"{block}.noise_sha256 is not the digest of the noise that the seed {seed} gives here.",
                    "Restore the row. BézierFlow's noise also depends on the kind of device: use the one that drew it.",
                )
        made = [self.sample(noise[None], grid, row) for noise, grid in zip(noises, measurement.grids, strict=True)]
        images = require_finite("its images", torch.cat(made))
        value = self._metric(images, torch.from_numpy(np.load(OUTPUT / measurement.case["array"])))
        with atomic(artifact(measurement, "images.npy")) as partial, partial.open("wb") as file:
            np.save(file, images.cpu().numpy())
        return Outcome(metrics={self._metric.name: value}, context=context)

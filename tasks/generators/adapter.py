"""A user's Python file with `generate(samples, context)`. docs/your-model.md describes it."""

import random
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.data.decoding import Pixels, as_viewed
from tasks.generators import Batch
from tasks.stage import Stage
from tasks.users_code import Context, call_with, file_or_folder, import_file, takes_context

RANGE_TOLERANCE = 1e-3


class Adapter:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        options = dict(settings.options)
        folder = stage.asset("model").absolute()
        self._generate = import_file(folder / options.pop("adapter"), "generate").generate
        assets = {name: file_or_folder(stage.asset(name)) for name in stage.request.assets}
        self._context = Context(stage.request.device, folder, assets, options)
        self.resolved = {"generator": "adapter"} | (options if takes_context(self._generate) else {})

    def __call__(self, samples: list[Sample]) -> Batch:
        _seed_global_generators(samples[0].seed or 0)
        given = [replace(sample, metadata=dict(sample.metadata or {})) for sample in samples]
        made = call_with(self._generate, given, self._context, "model")
        converted = [_to_pixels(image, sample.id) for image, sample in zip(made, samples, strict=True)]
        return Batch([pixels for pixels, _ in converted], {"pixels": [finite for _, finite in converted]})


def _seed_global_generators(seed: int) -> None:
    """A model that ignores the samples' seeds still repeats itself, and resumes, at one batch size."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _to_pixels(image: Any, sample_id: str) -> tuple[Pixels, bool]:
    """The bytes, and whether all values were finite."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        return np.asarray(as_viewed(image, [])), True
    if hasattr(image, "detach"):
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    values = np.atleast_3d(np.asarray(image))
    if values.shape[-1] not in (1, 3) and values.shape[0] in (1, 3):
        values = np.moveaxis(values, 0, -1)
    remedy = "Return PIL images, or arrays or tensors (H×W×3 or 3×H×W) of uint8, or of floats from 0 to 1."
    if values.ndim != 3 or values.shape[2] not in (1, 3) or not (values.dtype == np.uint8 or values.dtype.kind == "f"):
        raise InputError(f"For {sample_id}, your model returned {values.dtype} of shape {values.shape}.", remedy)
    if values.dtype != np.uint8:
        if not np.isfinite(values).all():
            return np.zeros((1, 1, 3), np.uint8), False
        if values.min() < -RANGE_TOLERANCE or values.max() > 1 + RANGE_TOLERANCE:
            raise InputError(f"For {sample_id}, your model returned {values.min():g} to {values.max():g}.", remedy)
        values = np.rint(values.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    # A copy: the model may reuse its buffer while this one is being saved.
    return np.broadcast_to(values, (*values.shape[:2], 3)).copy(), True


load = Adapter

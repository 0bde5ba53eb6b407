"""A user's Python file with `generate(samples, context)`. docs/your-model.md describes it."""

import importlib.util
import inspect
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.data.decoding import Pixels, as_viewed
from tasks.generators import Batch
from tasks.stage import Stage

RANGE_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Context:
    """The same object for every batch, so it can key a `functools.cache`."""

    device: str
    folder: Path
    assets: dict[str, Path]
    options: dict[str, Any]


@contextmanager
def users_code(folder: Path) -> Iterator[None]:
    """An exception in the user's file is reported with its line there."""
    try:
        yield
    except (MemoryError, ModuleNotFoundError):
        raise
    except (Exception, SystemExit) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(folder))]
        where = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        raise InputError(
            f"Your model failed{where}: {type(error).__name__}: {error}",
            "The traceback is in the stage's log.txt, inside the output folder. A stage has no network.",
        ) from error


def import_file(path: Path, *functions: str) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    specification = importlib.util.spec_from_file_location("users_model", path)
    assert specification and specification.loader
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    with users_code(path.parent):
        specification.loader.exec_module(module)
    for name in functions:
        if not callable(getattr(module, name, None)):
            raise InputError(f"{path.name} defines no function `{name}`.", "See docs/your-model.md.")
    return module


class Adapter:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        options = dict(settings.options)
        folder = stage.asset("model").absolute()
        self._generate = import_file(folder / options.pop("adapter"), "generate").generate
        assets = {name: _file_or_folder(stage.asset(name).absolute()) for name in stage.request.assets}
        self._context = Context(stage.request.device, folder, assets, options)
        self._takes_context = len(inspect.signature(self._generate).parameters) > 1
        self.resolved = {"generator": "adapter"} | (options if self._takes_context else {})

    def __call__(self, samples: list[Sample]) -> Batch:
        _seed_global_generators(samples[0].seed or 0)
        given = [replace(sample, metadata=dict(sample.metadata or {})) for sample in samples]
        with users_code(self._context.folder):
            made = list(self._generate(given, self._context) if self._takes_context else self._generate(given))
        if len(made) != len(samples):
            raise InputError(
                f"Your model returned {len(made)} images for {len(samples)} samples.",
                "Return one each, in order.",
            )
        converted = [_to_pixels(image, sample.id) for image, sample in zip(made, samples, strict=True)]
        return Batch([pixels for pixels, _ in converted], {"pixels": [finite for _, finite in converted]})


def _file_or_folder(folder: Path) -> Path:
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 and inside[0].is_file() else folder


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

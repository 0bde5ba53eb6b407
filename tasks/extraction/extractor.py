"""The interface of an extractor, and the pieces that most of them need."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from runner.contract.stages import Extraction
from tasks.data.views import View, Whole
from tasks.stage import Stage


class Item(NamedTuple):
    id: str
    # By what the manifest says the extractor reads: none, one, or a generated image and its reference.
    images: tuple[NDArray[Any], ...]
    prompt: str


class Extractor:
    """Gives one row of numbers for each item. A metric's module has a subclass named `load`."""

    view: View = Whole()
    cpu_batch = 8
    gpu_batch = 128
    # A batch also closes at this many bytes of pixels, so that large images take no more memory.
    batch_bytes = 256 << 20
    # Whether float16 may be tried on a GPU. It is used only if a probe agrees with float32.
    may_use_half = True
    # Where the definition fixes the precision, its name.
    fixed_precision: str | None = None

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        self.stage, self.spec, self.device = stage, spec, device

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        raise NotImplementedError

    def truncated(self, prompts: list[str]) -> list[bool]:
        return [False] * len(prompts)

    def upload(self, images: Sequence[NDArray[Any]]) -> torch.Tensor:
        """Images of one size as float32 NCHW, from 0 to 255, in channels-last memory."""
        dtype = torch.uint8 if images[0].dtype == np.uint8 else torch.float32
        stacked = torch.empty((len(images), *images[0].shape), dtype=dtype, pin_memory=self.device.type == "cuda")
        np.stack(images, out=stacked.numpy())
        return stacked.to(self.device, non_blocking=self.device.type == "cuda").permute(0, 3, 1, 2).float()

    def normalised(self, items: Sequence[Item], mean: Sequence[float], deviation: Sequence[float]) -> torch.Tensor:
        shift, scale = (torch.tensor(values, device=self.device).view(3, 1, 1) for values in (mean, deviation))
        return (self.upload([item.images[0] for item in items]) / 255 - shift) / scale

    def by_size(self, items: Sequence[Item], work: Callable[..., torch.Tensor]) -> torch.Tensor:
        """`work` on each run of equally sized items, with one tensor for each of their images."""
        return torch.cat([work(*map(self.upload, zip(*run, strict=True))) for run in _runs(items)])


def _runs(items: Sequence[Item]) -> Iterator[list[tuple[NDArray[Any], ...]]]:
    for _, run in groupby(items, key=lambda item: item.images[0].shape):
        yield [item.images for item in run]

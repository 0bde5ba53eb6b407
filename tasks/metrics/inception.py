"""The 2,048 pooled features of the FID Inception network, behind each of the four preprocessings."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.contract.stages import Extraction
from tasks.data.views import StretchedUnrounded
from tasks.extraction.extractor import Extractor, Item
from tasks.metrics.inception_network import Network, load_program
from tasks.stage import Stage

SIZE = 299


class Inception(Extractor):
    cpu_batch = 8
    gpu_batch = 256

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        self._protocol = spec.options["fid_protocol"]
        if self._protocol == "clean":
            self.view = StretchedUnrounded(SIZE)
        self._network = Network(load_program(stage, spec.assets["weights"]), device)

    def __call__(self, items: Sequence[Item]) -> Tensor:
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        with torch.autocast(kind, enabled=False):
            return self._network(self.by_size(items, lambda pixels: preprocess(pixels, self._protocol).to(dtype)))


def preprocess(pixels: Tensor, protocol: str) -> Tensor:
    """From NCHW in [0, 255] to the network's input. For `clean`, the view has resized it already."""
    if protocol == "pytorch-fid":
        return F.interpolate(pixels / 255, (SIZE, SIZE), mode="bilinear").mul_(2).sub_(1)
    if protocol == "torch-fidelity":
        pixels = tensorflow1_resize(pixels, SIZE)
    elif protocol == "torchmetrics":
        pixels = F.interpolate(pixels, (SIZE, SIZE), mode="bilinear", antialias=True)
    return (pixels - 128) / 128


def tensorflow1_resize(pixels: Tensor, size: int) -> Tensor:
    """Bilinear, with output i read at i × in/out: no half-pixel shift. Along x first, then y."""
    for axis in (3, 2):
        length = pixels.shape[axis]
        positions = torch.arange(size, dtype=torch.float32, device=pixels.device) * (length / size)
        low = positions.long()
        below, above = (pixels.index_select(axis, index) for index in (low, (low + 1).clamp(max=length - 1)))
        pixels = below + (above - below) * (positions - low).view(-1, *[1] * (3 - axis))
    return pixels


load = Inception

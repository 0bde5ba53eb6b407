"""SSIM (Wang et al. 2004) as torchmetrics has it from 1.4.2, with the range fixed at 1.

An 11-tap Gaussian of sigma 1.5, reflected borders, and the mean over the whole map.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.contract.errors import InputError
from tasks.extraction.extractor import Extractor, Item

RADIUS, SIGMA = 5, 1.5
C1, C2 = 0.01**2, 0.03**2


class Ssim(Extractor):
    may_use_half = False
    batch_bytes = 16 << 20

    def __call__(self, items: Sequence[Item]) -> Tensor:
        require_side(items, RADIUS + 1, "SSIM")
        return self.by_size(items, lambda first, second: ssim(first / 255, second / 255))


def require_side(items: Sequence[Item], least: int, metric: str) -> None:
    for item in items:
        if min(item.images[0].shape[:2]) < least:
            raise InputError(f"The image {item.id} is too small for {metric}.", f"It needs {least} pixels a side.")


def ssim(first: Tensor, second: Tensor) -> Tensor:
    # Centred, so that float32 loses less when the squared means are taken away.
    first, second = first - 0.5, second - 0.5
    maps = torch.cat([first, second, first * first, second * second, first * second], 1)
    taps = torch.exp(-0.5 * (torch.arange(-RADIUS, RADIUS + 1, device=maps.device, dtype=maps.dtype) / SIGMA) ** 2)
    window = (taps / taps.sum()).expand(maps.shape[1], 1, 1, -1)
    maps = F.pad(maps, [RADIUS] * 4, mode="reflect").contiguous(memory_format=torch.channels_last)
    maps = F.conv2d(F.conv2d(maps, window, groups=len(window)), window.mT, groups=len(window))
    mean_1, mean_2, square_1, square_2, product = maps.contiguous().chunk(5, 1)
    variances = (square_1 - mean_1**2).clamp_(min=0) + (square_2 - mean_2**2).clamp_(min=0)
    structure = (2 * (product - mean_1 * mean_2) + C2) / (variances + C2)
    mean_1, mean_2 = mean_1 + 0.5, mean_2 + 0.5
    return (structure * (2 * mean_1 * mean_2 + C1) / (mean_1**2 + mean_2**2 + C1)).mean((1, 2, 3))


load = Ssim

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
    """From the images' sum u and difference v, which need four blurred maps where x and y need five.

    Both of SSIM's factors then have one form: (u − v + 2C) / (u + v + 2C), of squared means or of variances.
    """
    # The sum is centred, so that float32 loses less when the squared means are taken away.
    pair = F.pad(torch.cat([(first + second).sub_(1), first - second], 1), [RADIUS] * 4, mode="reflect")
    maps = torch.cat([pair, pair * pair], 1).contiguous(memory_format=torch.channels_last)
    taps = torch.exp(-0.5 * (torch.arange(-RADIUS, RADIUS + 1, device=maps.device, dtype=maps.dtype) / SIGMA) ** 2)
    window = (taps / taps.sum()).expand(maps.shape[1], 1, 1, -1)
    maps = F.conv2d(F.conv2d(maps, window, groups=len(window)), window.mT, groups=len(window))
    means, squares = maps.contiguous().chunk(2, 1)
    variances = squares.addcmul_(means, means, value=-1).clamp_(min=0)
    means[:, : first.shape[1]] += 1
    return _factor(means.square_(), C1).mul_(_factor(variances, C2)).mean((1, 2, 3))


def _factor(moments: Tensor, constant: float) -> Tensor:
    of_sum, of_difference = moments.chunk(2, 1)
    of_sum += 2 * constant
    return (of_sum - of_difference).div_(of_sum.add_(of_difference))


load = Ssim

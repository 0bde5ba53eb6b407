"""Noise in, bytes out."""

import torch

from runner.contract.samples import Sample
from tasks.data.decoding import Pixels
from tasks.generators import Batch


def noise_sources(samples: list[Sample]) -> list[torch.Generator]:
    """On the CPU and one for each sample, so that neither the device nor the batch changes its noise."""
    return [torch.Generator().manual_seed(sample.seed or 0) for sample in samples]


def draw_noise(sources: list[torch.Generator], shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.stack([torch.randn(shape, generator=source) for source in sources]).to(device)


def guided(predictions: torch.Tensor, guidance: float) -> torch.Tensor:
    """Classifier-free guidance, from a doubled batch with the unconditional rows first."""
    without, given = predictions.chunk(2)
    return without + guidance * (given - without)


def finite_rows(values: torch.Tensor) -> torch.Tensor:
    return values.isfinite().flatten(1).all(1)


def to_pixels(images: torch.Tensor) -> list[Pixels]:
    """From NCHW in [0, 1], rounded as diffusers does."""
    scaled = images.float().nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
    return list(scaled.permute(0, 2, 3, 1).expand(-1, -1, -1, 3).contiguous().cpu().numpy())


def signed_to_batch(images: torch.Tensor, **earlier: torch.Tensor) -> Batch:
    """From NCHW in [-1, 1]. `earlier` holds `finite_rows` of what led to them."""
    finite = earlier | {"pixels": finite_rows(images)}
    return Batch(to_pixels(images * 0.5 + 0.5), {place: rows.tolist() for place, rows in finite.items()})

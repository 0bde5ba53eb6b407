"""What our own loops over a pipeline's modules share: the latents' shape, and their decoding."""

import torch

from tasks.generators.stock_pipeline import StockPipeline


class LatentLoop(StockPipeline):
    @property
    def latent_shape(self) -> tuple[int, int, int]:
        side = self.size // self.pipeline.vae_scale_factor
        return self.denoiser.config.in_channels, side, side

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self.pipeline.vae
        return vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor, return_dict=False)[0]

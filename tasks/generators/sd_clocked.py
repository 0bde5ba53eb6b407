"""Stable Diffusion under a clock: the pipeline's modules, driven by our solvers."""

from typing import Any

import torch

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from tasks.generators import Batch
from tasks.generators.stock_pipeline import StockPipeline
from tasks.sampling.solvers import Counted, solve_vp
from tasks.sampling.tensors import draw_noise, finite_rows, guided, noise_sources, signed_to_batch


class ClockedStableDiffusion(StockPipeline):
    default_solver = "ipndm_v"

    def __init__(self, pipeline: Any, options: dict[str, Any], device: torch.device) -> None:
        super().__init__(pipeline, options, device)
        if pipeline.scheduler.config.prediction_type != "epsilon" or pipeline.safety_checker is not None:
            raise InputError("--clock needs a model that predicts noise, and no safety checker.", "Leave one out.")

    def __call__(self, samples: list[Sample]) -> Batch:
        prompts, vae, guidance = [s.prompt or "" for s in samples], self.pipeline.vae, self.resolved["guidance"]
        negatives = [self.resolved["negative_prompt"] or ""] * len(prompts)
        text, negative = self.pipeline.encode_prompt(prompts, self.device, 1, guidance > 1, negatives)
        states = text if negative is None else torch.cat([negative, text])

        def noise(latents: torch.Tensor, timestep: float) -> torch.Tensor:
            rows = latents.repeat(len(states) // len(latents), 1, 1, 1).to(self.denoiser.dtype)
            predicted = self.denoiser(rows, latents.new_full((), timestep), states).sample.float()
            return predicted if negative is None else guided(predicted, guidance)

        side, field = self.size // self.pipeline.vae_scale_factor, Counted(noise)
        latents = draw_noise(noise_sources(samples), (self.denoiser.config.in_channels, side, side), self.device)
        schedule = self.pipeline.scheduler.alphas_cumprod
        latents = solve_vp(field, latents, self.resolved["clock"], schedule, self.resolved["solver"])
        field.require(self.resolved["steps"])
        images = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor, return_dict=False)[0]
        batch = signed_to_batch(images, conditioning=finite_rows(text), latents=finite_rows(latents))
        batch.marks["truncated"] = self.truncated(prompts)
        return batch

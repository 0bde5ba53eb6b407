"""Stable Diffusion under a clock: the pipeline's modules, driven by our solvers."""

from typing import Any

import torch

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from tasks.generators import Batch
from tasks.generators.latent import LatentLoop
from tasks.sampling.solvers import Counted, solve_vp
from tasks.sampling.tensors import draw_noise, finite_rows, guided, noise_sources, signed_to_batch


class ClockedStableDiffusion(LatentLoop):
    default_solver = "ipndm_v"

    def __init__(self, pipeline: Any, options: dict[str, Any], device: torch.device) -> None:
        super().__init__(pipeline, options, device)
        if pipeline.scheduler.config.prediction_type != "epsilon" or pipeline.safety_checker is not None:
            raise InputError("--clock needs a model that predicts noise, and no safety checker.", "Leave one out.")

    def encode(self, prompts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """The states, after the negative prompt's if there is guidance; and each prompt's mean, padding included."""
        negatives, is_guided = [self.resolved["negative_prompt"] or ""] * len(prompts), self.resolved["guidance"] > 1
        text, negative = self.pipeline.encode_prompt(prompts, self.device, 1, is_guided, negatives)
        return text if negative is None else torch.cat([negative, text]), text.float().mean(1)

    def follow(self, text: torch.Tensor, noise: torch.Tensor, grid: list[float], solver: str, nfe: int) -> torch.Tensor:
        copies = len(text) // len(noise)

        def predict(latents: torch.Tensor, timestep: float) -> torch.Tensor:
            rows = latents.repeat(copies, 1, 1, 1).to(self.denoiser.dtype)
            predicted = self.denoiser(rows, latents.new_full((), timestep), text).sample.float()
            return predicted if copies == 1 else guided(predicted, self.resolved["guidance"])

        latents = solve_vp(field := Counted(predict), noise, grid, self.pipeline.scheduler.alphas_cumprod, solver)
        field.require(nfe)
        return latents

    def __call__(self, samples: list[Sample]) -> Batch:
        prompts = [sample.prompt or "" for sample in samples]
        text, pooled = self.encode(prompts)
        noise = draw_noise(noise_sources(samples), self.latent_shape, self.device)
        latents = self.follow(text, noise, self.resolved["clock"], self.resolved["solver"], self.resolved["steps"])
        batch = signed_to_batch(self.decode(latents), conditioning=finite_rows(pooled), latents=finite_rows(latents))
        batch.marks["truncated"] = self.truncated(prompts)
        return batch

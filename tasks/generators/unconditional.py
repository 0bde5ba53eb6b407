"""Unconditional pixel diffusion in diffusers' layout, such as google/ddpm-cifar10-32, sampled with DDIM."""

import torch
from diffusers import DDIMScheduler, UNet2DModel

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.device import open_device
from tasks.generators import Batch
from tasks.sampling.schedulers import describe_scheduler
from tasks.sampling.solvers import solve_vp
from tasks.sampling.tensors import draw_noise, finite_rows, noise_sources, signed_to_batch
from tasks.stage import Stage
from tasks.weights import from_pretrained, loading


class Unconditional:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        self._device = open_device(stage)
        # Old snapshots keep every file at the top.
        root = stage.asset("model")
        unet, scheduler = (root / part if (root / part).is_dir() else root for part in ("unet", "scheduler"))
        self._network = stage.keep(
            "unet",
            lambda: from_pretrained(UNet2DModel, unet, "model").to(self._device, memory_format=torch.channels_last),
        )
        with loading("model"):
            self._scheduler = DDIMScheduler.from_pretrained(scheduler)
        self._scheduler.set_timesteps(settings.options["steps"])
        size = self._network.config.sample_size
        self._shape = (self._network.config.in_channels, *((size, size) if isinstance(size, int) else size))
        self.resolved = {
            "generator": "unconditional",
            "steps": settings.options["steps"],
            "scheduler": describe_scheduler(self._scheduler),
        }
        self._grid = settings.options.get("time_grid")
        if self._grid:
            if (predicted := self._scheduler.config.prediction_type) != "epsilon":
                raise InputError(f"--clock needs a model that predicts noise, not {predicted}.", "Leave it out.")
            self.resolved |= {"clock": self._grid, "solver": "ddim"}

    def __call__(self, samples: list[Sample]) -> Batch:
        state = draw_noise(noise_sources(samples), self._shape, self._device)
        finite = finite_rows(state)

        def predict(x: torch.Tensor, timestep: float | torch.Tensor) -> torch.Tensor:
            time = torch.as_tensor(timestep, device=self._device)
            noise = self._network(x.contiguous(memory_format=torch.channels_last), time).sample
            finite.logical_and_(finite_rows(noise))
            return noise

        if self._grid:
            state = solve_vp(predict, state, self._grid, self._scheduler.alphas_cumprod, "ddim")
        else:
            for timestep in self._scheduler.timesteps:
                state = self._scheduler.step(predict(state, timestep), timestep, state).prev_sample
        return signed_to_batch(state, latents=finite)


load = Unconditional

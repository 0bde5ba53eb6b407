"""A diffusers text-to-image model: load it, and choose the loop that samples it."""

from typing import Any

import torch

from runner.contract.stages import GenerateSettings
from tasks.device import open_device
from tasks.generators import Generator
from tasks.generators.sana import FastSana, StockSana
from tasks.generators.sd_clocked import ClockedStableDiffusion
from tasks.generators.snapshots import load_pipeline
from tasks.generators.stock_pipeline import StockPipeline
from tasks.sampling.compilation import Compiled
from tasks.stage import Stage


def lay_out(*networks: Any) -> None:
    """Convolutions are faster with channels last, on a GPU and on a CPU."""
    for network in networks:
        if network is not None and all(parameter.ndim < 5 for parameter in network.parameters()):
            network.to(memory_format=torch.channels_last)


def choose_loop(pipeline: Any, settings: GenerateSettings) -> type[StockPipeline]:
    has_clock = "time_grid" in settings.options
    if type(pipeline).__name__ == "SanaPipeline":
        return StockSana if settings.precision == "exact" and not has_clock else FastSana
    return (
        ClockedStableDiffusion if type(pipeline).__name__ == "StableDiffusionPipeline" and has_clock else StockPipeline
    )


def load(stage: Stage, settings: GenerateSettings) -> Generator:
    device = open_device(stage)
    pipeline = load_pipeline(stage, settings.options, device)
    generator = choose_loop(pipeline, settings)(pipeline, settings.options, device)
    vae = getattr(pipeline, "vae", None)
    if generator.size > 512 and hasattr(vae, "enable_slicing"):
        pipeline.vae.enable_slicing()  # Decoding takes the most memory, and one such image fills a GPU's cores.
    if settings.precision != "exact":
        lay_out(getattr(pipeline, "unet", None), vae)
    return Compiled(stage, settings, generator, generator.compile) if settings.compile else generator

"""The generating half of the text runtime: a prompt's pooled context, and its image as a PNG."""

from typing import Any

import diffusers
import torch
from PIL import Image

from runner.contract.errors import InputError
from runner.contract.files import atomic
from runner.contract.measurements import IMAGE_NAME, Measurement, Outcome
from tasks.device import open_device
from tasks.generators.sana import FastSana
from tasks.generators.sd_clocked import ClockedStableDiffusion
from tasks.generators.snapshots import load_pipeline
from tasks.paired import artifact, device_noise, require_finite
from tasks.sampling.tensors import to_pixels
from tasks.stage import Stage

PIPELINES = {"sana": "SanaPipeline", "sd15": "StableDiffusionPipeline"}


class TextImages:
    def __init__(self, stage: Stage, options: dict[str, Any]) -> None:
        self._device, self._solver, task = open_device(stage), options["solver"], options["task"]
        pipeline = load_pipeline(stage, {}, self._device)
        if (kind := type(pipeline).__name__) != PIPELINES[task]:
            raise InputError(f"asset_manifest: {task}.snapshot is a {kind}.", f"Give a {PIPELINES[task]}.")
        loop = FastSana if task == "sana" else ClockedStableDiffusion
        self._loop = loop(pipeline, {"guidance": options["guidance"]}, self._device)
        parts = {"generator": self._loop.denoiser, "text_encoder": pipeline.text_encoder, "vae": pipeline.vae}
        whole = torch.nn.ModuleDict(parts).eval().requires_grad_(False)
        self.models = parts if task == "sana" else {"sd15_generator_text_vae": whole}
        self.facts = {"source_revision": f"diffusers-{diffusers.__version__}", "resolution": self._loop.size}

    def __call__(self, measurement: Measurement) -> Outcome:
        loop, [seed], [grid] = self._loop, measurement.seeds, measurement.grids
        text, pooled = loop.encode([measurement.case["prompt"]])
        context = require_finite("its context", pooled[0])
        noise = device_noise(seed, (1, *loop.latent_shape), self._device)
        latents = require_finite("its latents", loop.follow(text, noise, grid, self._solver, measurement.row["nfe"]))
        [pixels] = to_pixels(require_finite("its image", loop.decode(latents)).float() * 0.5 + 0.5)
        with atomic(artifact(measurement, IMAGE_NAME)) as partial:
            Image.fromarray(pixels).save(partial, "PNG", compress_level=3)
        return Outcome(metrics={}, context=context.tolist())


load = TextImages

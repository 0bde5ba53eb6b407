"""Any diffusers text-to-image pipeline, through its own sampling loop."""

import inspect
from typing import Any

import torch

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from tasks.generators import Batch
from tasks.sampling.schedulers import describe_scheduler
from tasks.sampling.tensors import draw_noise, finite_rows, noise_sources, to_pixels

ARGUMENTS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "negative_prompt": "negative_prompt",
}


class StockPipeline:
    # Set by the subclasses that can follow a clock.
    default_solver: str | None = None

    def __init__(self, pipeline: Any, options: dict[str, Any], device: torch.device) -> None:
        self.pipeline, self.device = pipeline, device
        self.denoiser = getattr(pipeline, "transformer", None) or pipeline.unet
        self._parameters = inspect.signature(pipeline.__call__).parameters
        if "prompt" not in self._parameters:
            raise InputError(f"{type(pipeline).__name__} takes no prompt.", "Give a text-to-image model.")
        self.size = options.get("size") or self._own_size()
        self.arguments: dict[str, Any] = {"height": self.size, "width": self.size}
        self.resolved: dict[str, Any] = {
            "generator": type(pipeline).__name__,
            "size": self.size,
            "dtype": str(self.denoiser.dtype).removeprefix("torch."),
            "scheduler": describe_scheduler(pipeline.scheduler),
        }
        for option, argument in ARGUMENTS.items():
            value = options.get(option)
            if argument in self._parameters:
                # An empty negative prompt is the pipeline's own default, which is not always the empty string.
                self.resolved[option] = self._parameters[argument].default if value is None else value
                self.arguments |= {} if value in (None, "") else {argument: value}
            elif value not in (None, ""):
                raise InputError(f"{type(pipeline).__name__} has no {option}.", "Use --task coco or a manifest.")
        if grid := options.get("time_grid"):
            if not self.default_solver:
                raise InputError(f"{type(pipeline).__name__} cannot follow a clock.", "Leave out --clock.")
            self.resolved |= {"clock": grid, "solver": options.get("solver", self.default_solver)}
        if "safety_checker" in pipeline.components:
            self.resolved["safety_checker"] = pipeline.safety_checker is not None

    def _own_size(self) -> int:
        latent = getattr(self.pipeline, "default_sample_size", None) or self.denoiser.config.sample_size
        return int(latent * getattr(self.pipeline, "vae_scale_factor", 1))

    def compile(self) -> None:
        self.denoiser.compile()
        self._compile_decoder()

    def _compile_decoder(self) -> None:
        if vae := getattr(self.pipeline, "vae", None):
            vae.decoder.compile()

    def truncated(self, prompts: list[str]) -> list[bool]:
        limit = self._parameters.get("max_sequence_length")
        longest = limit.default if limit else self.pipeline.tokenizer.model_max_length
        return [len(ids) > longest for ids in self.pipeline.tokenizer(prompts, verbose=False).input_ids]

    def __call__(self, samples: list[Sample]) -> Batch:
        prompts, sources = [sample.prompt or "" for sample in samples], noise_sources(samples)
        arguments = self.arguments | {"prompt": prompts, "generator": sources, "output_type": "pt"}
        if "negative_prompt" in arguments:
            arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(samples)
        if hasattr(self.pipeline, "unet") and "latents" in self._parameters:
            # Drawn in float32, so that --dtype leaves the noise alone.
            side = self.size // self.pipeline.vae_scale_factor
            noise = draw_noise(sources, (self.denoiser.config.in_channels, side, side), self.device)
            arguments["latents"] = noise.to(self.denoiser.dtype)
        with DecoderWatch(getattr(self.pipeline, "vae", None)) as finite:
            output = self.pipeline(**arguments)
        finite.setdefault("pixels", finite_rows(output.images).tolist())
        marks = {"truncated": self.truncated(prompts)}
        if (flagged := getattr(output, "nsfw_content_detected", None)) is not None:
            marks["flagged"] = [bool(flag) for flag in flagged]
        return Batch(to_pixels(output.images), finite, marks)


class DecoderWatch:
    """Checks what enters and leaves the VAE, before the pipeline clamps it.

    Conditioning that is not finite reaches the latents, and is caught there.
    """

    def __init__(self, vae: Any) -> None:
        self._vae = vae

    def __enter__(self) -> dict[str, list[bool]]:
        finite: dict[str, list[bool]] = {}

        def watched(latents: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            output = type(self._vae).decode(self._vae, latents, *arguments, **options)
            finite.setdefault("latents", []).extend(finite_rows(latents).tolist())
            finite.setdefault("pixels", []).extend(finite_rows(output[0]).tolist())
            return output

        if self._vae is not None:
            self._vae.decode = watched
        return finite

    def __exit__(self, *_: object) -> None:
        if self._vae is not None:
            del self._vae.decode

"""SANA: diffusers' own loop, and a faster one over the same modules."""

import inspect
from typing import Any

import torch

from runner.contract.samples import Sample
from runner.digests import digest_json
from tasks.generators import Batch
from tasks.generators.latent import LatentLoop
from tasks.generators.sana_network import Conditioning, SanaNetwork, encode_tokens
from tasks.generators.stock_pipeline import StockPipeline
from tasks.sampling.solvers import Counted, solve_flow
from tasks.sampling.tensors import draw_noise, finite_rows, guided, noise_sources, signed_to_batch

TEXT_POSITIONS = 300


class StockSana(StockPipeline):
    def __init__(self, pipeline: Any, options: dict[str, Any], device: torch.device) -> None:
        super().__init__(pipeline, options, device)
        lines = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        lines = lines if options.get("instruction", True) else None
        # With binning, the model would sample at its own size and resize the result in silence.
        self.arguments |= {"use_resolution_binning": False, "complex_human_instruction": lines}
        self.instruction = "\n".join(lines or [])
        self.resolved["instruction"] = digest_json(lines)[:16] if lines else None
        self.token_limit = TEXT_POSITIONS + (len(pipeline.tokenizer.encode(self.instruction)) - 2 if lines else 0)

    def tokens(self, prompts: list[str], instruction: str, **options: Any) -> list[list[int]]:
        texts = [instruction + prompt.lower().strip() for prompt in prompts]
        return list(self.pipeline.tokenizer(texts, verbose=False, **options).input_ids)

    def truncated(self, prompts: list[str]) -> list[bool]:
        return [len(ids) > self.token_limit for ids in self.tokens(prompts, self.instruction)]


class FastSana(StockSana, LatentLoop):
    """Encodes only real tokens, the negative prompt once, and each prompt's keys and values once."""

    default_solver = "euler"

    def __init__(self, pipeline: Any, options: dict[str, Any], device: torch.device) -> None:
        super().__init__(pipeline, options, device)
        self._network = SanaNetwork(pipeline.transformer)
        self._guidance = self.resolved["guidance"]
        self._negative: Conditioning | None = None
        if self._guidance > 1:
            negative = [self.resolved["negative_prompt"]]
            self._negative = self._network.condition(*self._encode(negative, "", TEXT_POSITIONS))

    def compile(self) -> None:
        self._network.compile()
        self._compile_decoder()

    def _encode(self, prompts: list[str], instruction: str, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The states that diffusers keeps (the first position and the last 299), less the padding."""
        rows = self.tokens(prompts, instruction, truncation=True, max_length=limit)
        states, mask = encode_tokens(self.pipeline.text_encoder, rows, self.pipeline.tokenizer.pad_token_id)
        kept = [0, *range(limit - TEXT_POSITIONS + 1, mask.shape[1])]
        return states[:, kept], mask[:, kept]

    def encode(self, prompts: list[str]) -> tuple[Conditioning, torch.Tensor]:
        """What the network attends to, and the mean state of each prompt's tokens."""
        states, mask = self._encode(prompts, self.instruction, self.token_limit)
        real = states.to(self.denoiser.dtype).float().masked_fill(~mask[..., None], 0)
        return self._network.condition(states, mask), real.sum(1) / mask.sum(1, keepdim=True)

    def _velocity(self, text: Conditioning, state: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        time = (timestep * self.denoiser.config.timestep_scale).reshape(1)
        predicted = self._network(state, time, text, self._negative).float()
        # Some checkpoints also predict a variance.
        return (guided(predicted, self._guidance) if self._negative else predicted)[:, : state.shape[1]]

    def follow(self, text: Conditioning, noise: torch.Tensor, grid: list[float], solver: str, nfe: int) -> torch.Tensor:
        """A clock runs from noise to data, and the noise level the other way. No flow shift is applied."""
        levels = (1 - torch.tensor(grid, dtype=torch.float32)).tolist()
        field = Counted(lambda state, level: self._velocity(text, state, 1000 * noise.new_full((), level)))
        latents = solve_flow(field, noise, levels, solver)
        field.require(nfe)
        return latents

    def __call__(self, samples: list[Sample]) -> Batch:
        prompts, sources = [sample.prompt or "" for sample in samples], noise_sources(samples)
        text, _ = self.encode(prompts)
        latents, scheduler = draw_noise(sources, self.latent_shape, self.device), self.pipeline.scheduler
        if grid := self.resolved.get("clock"):
            latents = self.follow(text, latents, grid, self.resolved["solver"], self.resolved["steps"])
        else:
            scheduler.set_timesteps(self.resolved["steps"], device=self.device)
            options = self.pipeline.prepare_extra_step_kwargs(sources, 0.0) | {"return_dict": False}
            for timestep in scheduler.timesteps:
                latents = scheduler.step(self._velocity(text, latents, timestep), timestep, latents, **options)[0]
        finite_text = text.finite & self._negative.finite if self._negative else text.finite
        batch = signed_to_batch(self.decode(latents), conditioning=finite_text, latents=finite_rows(latents))
        batch.marks["truncated"] = self.truncated(prompts)
        return batch

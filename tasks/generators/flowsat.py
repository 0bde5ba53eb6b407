"""FlowSat's sampler, on the same fast network as SANA. Everything stays in the run's dtype, as published."""

from typing import Any

import torch
from diffusers import AutoencoderDC
from transformers import AutoTokenizer, Gemma2Model

from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.device import open_device
from tasks.generators import Batch, Generator, text_to_image
from tasks.generators.diffusion import lay_out
from tasks.generators.flowsat_model import load_model
from tasks.generators.sana_network import Conditioning, SanaNetwork, encode_tokens
from tasks.generators.snapshots import DTYPES, load_network
from tasks.sampling.compilation import Compiled
from tasks.sampling.solvers import solve_flow
from tasks.sampling.tensors import finite_rows, guided, signed_to_batch
from tasks.stage import Stage
from tasks.weights import loading

RECORDED = (
    *("steps", "guidance", "size", "dtype"),
    *("noise_group", "uncond_metadata", "text_encoder", "max_caption_len"),
)


class FlowSat:
    def __init__(self, stage: Stage, options: dict[str, Any]) -> None:
        self._device, self._dtype, self._options = open_device(stage), DTYPES[options["dtype"]], options
        self._model = load_model(stage, geographic=not options["no_satclip"]).to(self._device, self._dtype)
        self._network = SanaNetwork(self._model.transformer)
        base = stage.asset("base")
        # The causal-LM class gives the same last hidden state, so the two modes differ only in precision.
        text_dtype = torch.float32 if options["text_encoder"] == "fp32-eager" else self._dtype
        self._text_encoder = load_network(Gemma2Model, base / "text_encoder", text_dtype).to(self._device)
        self._vae = load_network(AutoencoderDC, base / "vae", self._dtype).to(self._device)
        lay_out(self._vae)
        with loading("base"):
            self._tokenizer = AutoTokenizer.from_pretrained(base / "tokenizer")
        self._null = self.condition([""])
        # Each kind of device has its own random numbers, and the published rule draws on the device.
        self.resolved = {"generator": "flowsat", "noise_device": self._device.type}
        self.resolved |= {name: options[name] for name in RECORDED}
        if grid := options.get("time_grid"):
            self.resolved["clock"] = grid
            self._times = 1 - torch.tensor(grid, dtype=torch.float32)
        else:
            self._times = torch.linspace(1, 0, options["steps"] + 1, dtype=self._dtype, device=self._device)

    def compile(self) -> None:
        self._network.compile()
        self._vae.decoder.compile()

    def condition(self, captions: list[str]) -> Conditioning:
        padding = self._tokenizer.pad_token_id
        rows = self._tokenizer(captions, truncation=True, max_length=self._options["max_caption_len"]).input_ids
        return self._network.condition(*encode_tokens(self._text_encoder, [row or [padding] for row in rows], padding))

    def field(self, samples: list[Sample], text: Conditioning) -> Any:
        """From a state and a time to both branches' velocities."""
        vectors = [(sample.metadata or {})["vector"] for sample in samples]
        metadata = torch.tensor(vectors, dtype=torch.float32).to(self._device, self._dtype)
        null = torch.zeros_like(metadata) if self._options["uncond_metadata"] == "zero" else metadata
        added = self._model.modulation(torch.cat([null, metadata]))
        # The time goes in as it is, from 1 to 0.
        return lambda x, time: self._network(x, x.new_full((1,), time, dtype=torch.float32), text, self._null, added)

    def _noise(self, sample: Sample) -> torch.Tensor:
        """Its row of the one draw that its group shares."""
        row, rows = (sample.metadata or {})["noise_row"]
        side = self._options["size"] // self._vae.spatial_compression_ratio
        source = torch.Generator(self._device).manual_seed(sample.seed or 0)
        shape = (rows, self._vae.config.latent_channels, side, side)
        return torch.randn(shape, generator=source, device=self._device, dtype=self._dtype)[row]

    def __call__(self, samples: list[Sample]) -> Batch:
        captions = [sample.prompt or "" for sample in samples]
        text = self.condition(captions)
        field, guidance = self.field(samples, text), self._options["guidance"]
        noise = torch.stack([self._noise(sample) for sample in samples])
        latents = solve_flow(lambda x, time: guided(field(x, time), guidance), noise, self._times.tolist(), "euler")
        images = self._vae.decode(latents / self._vae.config.scaling_factor).sample
        batch = signed_to_batch(images, conditioning=text.finite & self._null.finite, latents=finite_rows(latents))
        lengths = map(len, self._tokenizer(captions, verbose=False).input_ids)
        batch.marks["truncated"] = [length > self._options["max_caption_len"] for length in lengths]
        return batch


def load(stage: Stage, settings: GenerateSettings) -> Generator:
    if "base" not in stage.request.assets:
        return text_to_image.load(stage, settings)  # Another model, under the same protocol.
    generator = FlowSat(stage, settings.options)
    return Compiled(stage, settings, generator, generator.compile) if settings.compile else generator

"""FlowSat's weights: SANA's transformer, and a metadata encoder whose output joins the time's modulation."""

import math
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import SanaTransformer2DModel
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from runner.contract.errors import IntegrityError, some_of
from tasks.stage import Stage
from tasks.weights import SUFFIXES, load_exactly, loading, read_tensors

FIELDS, FEATURES, HIDDEN, FIELD_FEATURES = 7, 360, 512, 256
# FlowSat wraps this layer in a module of its own, which adds a level to its keys.
WRAPPED, UNWRAPPED = "transformer.time_embed.linear.linear.", "transformer.time_embed.linear."


def metadata_features(metadata: Tensor) -> Tensor:
    """360 features of the normalised vector, which must be in the run's dtype: its rounding is part of the signal.

    Longitude and latitude enter as if their 0 to 1000 were degrees. The weights were trained on that.
    """
    a, b = (metadata[:, field] * math.pi / 180 for field in (0, 1))
    point = torch.stack([b.cos() * a.cos(), b.cos() * a.sin(), b.sin()], 1)
    parts = (point, 32), (metadata[:, 4:7], 16), (metadata[:, 2:3], 16), (metadata[:, 3:4], 16)
    return torch.cat([_fourier(values.float(), octaves) for values, octaves in parts], 1).to(metadata.dtype)


def _fourier(values: Tensor, octaves: int) -> Tensor:
    angles = (values[..., None] * 2.0 ** torch.arange(octaves, dtype=torch.float32, device=values.device)).flatten(1)
    return torch.cat([values, angles.sin(), angles.cos()], 1)


class FlowSatModel(nn.Module):
    """Its attribute names and layer numbers are the checkpoint's keys."""

    def __init__(self, config: dict[str, Any], *, geographic: bool) -> None:
        super().__init__()
        self.transformer = SanaTransformer2DModel.from_config(config)
        width = config["num_attention_heads"] * config["attention_head_dim"]
        self.metadata_mod = nn.Linear(width, 6 * width, bias=False)
        fields = (
            nn.Sequential(nn.Linear(FIELD_FEATURES, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(FIELDS)
        )
        self.metadata_embed = nn.ModuleDict({"layers": nn.ModuleList(fields)})
        self.external_metadata_encoder = None
        if geographic:
            layers = [
                layer for n in (FEATURES, HIDDEN) for layer in (nn.Linear(n, HIDDEN), nn.GELU("tanh"), nn.Identity())
            ]
            self.external_metadata_encoder = nn.ModuleDict(
                {"projection": nn.Sequential(*layers, nn.Linear(HIDDEN, width))}
            )

    def modulation(self, metadata: Tensor) -> Tensor:
        if self.external_metadata_encoder is not None:
            embedded = self.external_metadata_encoder["projection"](metadata_features(metadata))
        else:
            waves = (get_timestep_embedding(field, FIELD_FEATURES, True, 0).to(metadata.dtype) for field in metadata.T)
            embedded = sum(layer(wave) for layer, wave in zip(self.metadata_embed["layers"], waves, strict=True))
        return self.metadata_mod(embedded / (embedded.norm(dim=1, keepdim=True) + 1e-6) * embedded.shape[1] ** 0.5)


def load_model(stage: Stage, *, geographic: bool | None) -> FlowSatModel:
    """Always from the snapshot's config: another split of the heads has the same shapes, and computes nonsense.

    With `geographic` None, the checkpoint decides.
    """
    stored = read_tensors(stage.asset_file("model", *SUFFIXES), "checkpoint")
    tensors = {key.removeprefix("module.").replace(WRAPPED, UNWRAPPED): value for key, value in stored.items()}
    has_encoder = any(key.startswith("external_metadata_encoder.") for key in tensors)
    with loading("base"), init_empty_weights():
        config = SanaTransformer2DModel.load_config(stage.asset("base") / "transformer")
        model = FlowSatModel(config, geographic=has_encoder if geographic is None else geographic)
    try:
        load_exactly(model, tensors, "checkpoint")
    except IntegrityError as error:
        if geographic is None or geographic == has_encoder:
            raise
        advice = (
            "Leave out --no-satclip." if has_encoder else "If it was trained without that encoder, pass --no-satclip."
        )
        raise IntegrityError(error.cause, advice) from None
    if broken := [key for key, value in tensors.items() if not value.isfinite().all()]:
        raise IntegrityError(f"The checkpoint holds NaN or infinity in {some_of(broken)}.", "Take an earlier one.")
    return model.eval()


def run(stage: Stage) -> dict[str, Any]:
    """As a stage of its own: is a checkpoint complete?"""
    model = load_model(stage, geographic=None)
    return {
        "tensors": len(model.state_dict()),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "geographic_encoder": model.external_metadata_encoder is not None,
    }

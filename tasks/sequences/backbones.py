"""A checkpoint or a user's adapter behind one interface. Noise, solver and call count stay with the caller."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from runner.contract.errors import InputError, IntegrityError
from tasks.sampling.solvers import Field
from tasks.sequences.forecast_windows import TIME_COLUMNS
from tasks.sequences.otflow import Config, OTFlow
from tasks.users_code import import_file, users_code
from tasks.weights import load_exactly, loading

MIN_CHECKPOINT_BYTES = 1024
SUPPORTED = {"ctx_encoder": "hybrid", "fu_net_type": "transformer"}
USE_AN_ADAPTER = "Wrap such a model in an adapter file: see docs/sequences.md."


class Backbone(ABC):
    """Histories are [count, history_len, features]. States are [count × members, state_dim], history by history."""

    model: Any
    device: torch.device
    history_len: int
    horizon: int
    state_dim: int
    time_feature_mode: str | None
    molecule_stats: Mapping[str, Any] | None

    @abstractmethod
    def context(self, histories: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def field(self, histories: torch.Tensor, members: int) -> Field: ...


class Checkpoint(Backbone):
    def __init__(self, path: Path, device: torch.device, *, fused: bool) -> None:
        if path.stat().st_size < MIN_CHECKPOINT_BYTES:
            raise IntegrityError(
                f"The checkpoint {path.name} has under {MIN_CHECKPOINT_BYTES} bytes.",
                "It may be a Git LFS pointer or a broken copy: fetch the real file.",
            )
        with loading(path.name):
            saved = torch.load(path, map_location="cpu", weights_only=True)
            config = _config(saved, path.name)
            self.model = OTFlow(config, fused=fused)
            load_exactly(self.model, saved["model_state"], path.name)
        self.model.to(device).eval().requires_grad_(False)
        self.device, self.molecule_stats = device, saved.get("molecule_stats")
        self.history_len, self.horizon, self.state_dim = config.history_len, config.horizon, config.state_dim
        self.time_feature_mode = list(TIME_COLUMNS)[config.time_columns]

    def context(self, histories: torch.Tensor) -> torch.Tensor:
        return self.model.encode(histories).summary

    def field(self, histories: torch.Tensor, members: int) -> Field:
        encoded = self.model.encode(histories)
        return lambda x, u: self.model(x, x.new_full((1, 1), u), encoded)


def _config(saved: Any, name: str) -> Config:
    if not isinstance(saved, dict) or not {"cfg", "model_state"} <= saved.keys():
        raise InputError(f"{name} lacks cfg or model_state, so it is not an OTFlow checkpoint.", USE_AN_ADAPTER)
    try:
        config = Config.model_validate(saved["cfg"].get("data", {}) | saved["cfg"].get("model", {}))
        unsupported = {key: getattr(config, key) for key, value in SUPPORTED.items() if getattr(config, key) != value}
    except ValidationError as error:
        unsupported = {str(problem["loc"][0]): problem["input"] for problem in error.errors()}
    if unsupported:
        listed = ", ".join(f"{key} {value!r}" for key, value in unsupported.items())
        raise InputError(f"{name} has {listed}; only the default OTFlow architecture is built in.", USE_AN_ADAPTER)
    return config


class Adapter(Backbone):
    """A user's file with `load(checkpoint, device)`."""

    def __init__(self, path: Path, checkpoint: Path | None, device: torch.device) -> None:
        self._users_code = partial(users_code, path.parent)
        load = import_file(path, "load").load
        with self._users_code():
            self.model = model = load(checkpoint, device)
        if isinstance(model, torch.nn.Module):
            model.eval().requires_grad_(False)
        sizes = {name: getattr(model, name, None) for name in ("history_len", "horizon", "state_dim")}
        lacking = [name for name, size in sizes.items() if type(size) is not int or size < 1]
        lacking += [name for name in ("context", "velocity", "state_dict") if not callable(getattr(model, name, None))]
        self.time_feature_mode = getattr(model, "time_feature_mode", None)
        lacking += ["time_feature_mode"] * (self.time_feature_mode not in (None, *TIME_COLUMNS))
        if lacking:
            raise InputError(f"The model of {path.name} has no valid {', '.join(lacking)}.", "See docs/sequences.md.")
        self.history_len, self.horizon, self.state_dim = model.history_len, model.horizon, model.state_dim
        self.device, self.molecule_stats = device, getattr(model, "molecule_stats", None)

    def context(self, histories: torch.Tensor) -> torch.Tensor:
        with self._users_code():
            return torch.as_tensor(self.model.context(histories)).float()

    def field(self, histories: torch.Tensor, members: int) -> Field:
        with self._users_code():
            encoded = self.model.encode(histories) if hasattr(self.model, "encode") else histories
            repeated = encoded.repeat_interleave(members, 0)

        def velocity(x: torch.Tensor, u: float) -> torch.Tensor:
            with self._users_code():
                found = self.model.velocity(x, x.new_full((len(x), 1), u), repeated)
            if not isinstance(found, torch.Tensor) or found.shape != x.shape:
                shown = tuple(found.shape) if isinstance(found, torch.Tensor) else type(found).__name__
                raise InputError(
                    f"Your velocity returned {shown} for x of {tuple(x.shape)}.", "Return a tensor like x."
                )
            return found.float()

        return velocity

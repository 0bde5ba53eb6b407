"""Proof that measuring leaves a model as it was loaded."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from runner.contract.errors import IntegrityError

# Hashing a larger model would take longer than the measurement before it.
LARGE_BYTES = 64 << 20


def module_fingerprint(module: Any) -> str:
    """GenODE's recipe: the key, dtype, shape and bytes of each entry of the state dict, in key order."""
    digest = hashlib.sha256()
    for key, tensor in sorted(_state(module).items()):
        digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _state(module: Any) -> Mapping[str, torch.Tensor]:
    while not hasattr(module, "state_dict"):
        module = next(getattr(module, name) for name in ("model", "rm", "scorer") if hasattr(module, name))
    return module.state_dict()


class Frozen:
    def __init__(self, models: Mapping[str, Any]) -> None:
        self._models = models
        self.fingerprints = {name: module_fingerprint(model) for name, model in models.items()}
        sizes = {name: sum(tensor.nbytes for tensor in _state(model).values()) for name, model in models.items()}
        self._large = {name for name, size in sizes.items() if size > LARGE_BYTES}

    def verify(self, *, hash_large: bool = True) -> None:
        for name, model in self._models.items():
            if change := self._change(name, model, hash_large or name not in self._large):
                raise IntegrityError(
                    f"backbone {name!r} is not frozen: {change}.", "A model must not change while it is measured."
                )

    def _change(self, name: str, model: Any, hashing: bool) -> str | None:
        if isinstance(model, torch.nn.Module):
            if any(part.training for part in model.modules()):
                return "it is in training mode"
            if any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters()):
                return "it has gradients"
        return "its weights changed" if hashing and module_fingerprint(model) != self.fingerprints[name] else None

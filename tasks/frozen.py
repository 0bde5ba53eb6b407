"""Proof that measuring leaves a model as it was loaded."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from runner.contract.errors import IntegrityError


def module_fingerprint(module: Any) -> str:
    """GenODE's recipe: the key, dtype, shape and bytes of each entry of the state dict, in key order."""
    while not hasattr(module, "state_dict"):
        module = next(getattr(module, name) for name in ("model", "rm", "scorer") if hasattr(module, name))
    digest = hashlib.sha256()
    for key, tensor in sorted(module.state_dict().items()):
        digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


class Frozen:
    def __init__(self, models: Mapping[str, Any]) -> None:
        self._models = models
        self._fingerprints = {name: module_fingerprint(model) for name, model in models.items()}

    def verify(self) -> None:
        for name, model in self._models.items():
            if change := self._change(name, model):
                raise IntegrityError(
                    f"backbone {name!r} is not frozen: {change}.", "A model must not change while it is measured."
                )

    def _change(self, name: str, model: Any) -> str | None:
        if isinstance(model, torch.nn.Module):
            if any(part.training for part in model.modules()):
                return "it is in training mode"
            if any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters()):
                return "it has gradients"
        return None if module_fingerprint(model) == self._fingerprints[name] else "its weights changed"

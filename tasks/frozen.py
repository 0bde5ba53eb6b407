"""Proof that measuring leaves a model as it was loaded."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from runner.contract.errors import IntegrityError

# Fingerprinting a larger model again would take longer than the measurement before it.
LARGE_BYTES = 64 << 20
# A prime, so that no layer's rows line up with the columns.
CHECKSUM_COLUMNS = 1021


def module_fingerprint(module: Any) -> str:
    """GenODE's recipe: the key, dtype, shape and bytes of each entry of the state dict, in key order."""
    digest = hashlib.sha256()
    for key, tensor in sorted(_state(module).items()):
        digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def module_checksum(module: Any) -> str:
    """Notices a change by accident, at the speed of memory: each tensor is summed by columns where it lies."""
    digest = hashlib.sha256()
    for key, tensor in sorted(_state(module).items()):
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        whole = len(data) - len(data) % (8 * CHECKSUM_COLUMNS)
        sums = data[:whole].view(torch.int64).view(-1, CHECKSUM_COLUMNS).sum(0) if whole else data[:0]
        digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(torch.cat([sums.view(torch.uint8), data[whole:]]).cpu().numpy())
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
        self._checksums = {name: module_checksum(models[name]) for name, size in sizes.items() if size > LARGE_BYTES}

    def verify(self, *, hash_large: bool = True) -> None:
        for name, model in self._models.items():
            if change := self._change(name, model, hash_large):
                raise IntegrityError(
                    f"backbone {name!r} is not frozen: {change}.", "A model must not change while it is measured."
                )

    def _change(self, name: str, model: Any, hash_large: bool) -> str | None:
        if isinstance(model, torch.nn.Module):
            if any(part.training for part in model.modules()):
                return "it is in training mode"
            if any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters()):
                return "it has gradients"
        if name in self._checksums:
            has_changed = hash_large and module_checksum(model) != self._checksums[name]
        else:
            has_changed = module_fingerprint(model) != self.fingerprints[name]
        return "its weights changed" if has_changed else None

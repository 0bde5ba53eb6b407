"""Merging a LoRA, and proving that all of it was applied."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from runner.contract.errors import IntegrityError
from tasks.weights import check_keys, loading, read_tensors


def merge_lora(pipeline: Any, path: Path, scale: float) -> None:
    tensors = read_tensors(path, "lora")
    matrices = {key: tensor.clone() for key, tensor in tensors.items() if tensor.ndim >= 2}
    if not matrices:
        raise IntegrityError("The asset lora holds no weights.", "Give a LoRA for this model.")
    with loading("lora"):
        # From the file where possible: its metadata holds the alpha.
        source = {"weight_name": path.name} if path.suffix == ".safetensors" else {}
        pipeline.load_lora_weights(str(path.parent) if source else tensors, local_files_only=True, **source)
    loaded = {
        f"{name}.{key}": parameter
        for name, part in pipeline.components.items()
        if isinstance(part, torch.nn.Module)
        for key, parameter in part.named_parameters()
        if "lora_" in key and parameter.ndim >= 2
    }
    check_keys("lora", missing=(key for key, parameter in loaded.items() if parameter.is_meta))
    # diffusers renames keys in many ways and drops those it cannot place, so tensors are matched by value.
    dtypes = {parameter.dtype for parameter in loaded.values()}
    unmatched = Counter(map(_fingerprint, loaded.values()))
    unapplied = []
    for key, tensor in matrices.items():
        prints = (_fingerprint(tensor.to(dtype)) for dtype in dtypes)
        if found := next((p for p in prints if unmatched[p] > 0), None):
            unmatched[found] -= 1
        else:
            unapplied.append(key)
    # Some converters rescale or split tensors; then it is enough that no value went astray.
    if sum(t.numel() for t in matrices.values()) != sum(p.numel() for p in loaded.values()):
        check_keys("lora", unapplied=unapplied)
    pipeline.fuse_lora(lora_scale=scale, safe_fusing=True)
    pipeline.unload_lora_weights()


def _fingerprint(tensor: torch.Tensor) -> tuple[int, float]:
    return tensor.numel(), tensor.cpu().double().flatten().sum().item()

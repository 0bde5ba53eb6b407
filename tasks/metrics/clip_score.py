"""The scaled cosine of image and prompt embeddings, under each tool's rule for negative values."""

import torch

from runner.contract.stages import Measured
from tasks.metrics import Evidence


def measure(evidence: Evidence) -> Measured:
    images, prompts = evidence.generated
    pairs = zip(images.blocks(), prompts.blocks(), strict=True)
    scores = evidence.options["scale"] * torch.cat([torch.cosine_similarity(*pair) for pair in pairs])
    if evidence.options["clamp"] == "each":
        scores = scores.clamp(min=0)
    mean = scores.mean().item()
    return Measured(value=max(mean, 0) if evidence.options["clamp"] == "mean" else mean, per_sample=scores.tolist())

"""The Fréchet distance between Gaussians fitted to two sets of features (Heusel et al. 2017).

With BᵀB = Σ₂, the trace of (Σ₁Σ₂)^½ is the sum of the roots of the eigenvalues of BΣ₁Bᵀ. That matrix
is symmetric, so no complex number arises, however few the samples.
"""

import numpy as np
import torch

from runner.contract.stages import Measured
from tasks.metrics import Evidence, Features

SPLIT_SEED = 0


def measure(evidence: Evidence) -> Measured:
    generated, reference = evidence.generated[0], evidence.reference
    assert reference
    measured = Measured(value=distance(generated, reference), is_influence=True, details={"extrapolated": None})
    rows = generated.rows
    if evidence.detailed and rows is not None and len(rows) > rows.shape[1]:
        measured.per_sample = influence(generated, reference).tolist()
        if len(rows) // 2 > rows.shape[1]:
            measured.details["extrapolated"] = extrapolate(generated, reference, measured.value)
    return measured


def distance(first: Features, second: Features) -> float:
    if _is_small(first) and _is_small(second):
        roots = torch.linalg.svdvals(first.factor @ second.factor.T)
        first_trace = first.factor.square().sum()
    else:
        if _is_small(first):
            first, second = second, first
        roots = _roots(torch.linalg.eigvalsh(second.factor @ first.covariance @ second.factor.T))
        first_trace = first.covariance.trace()
    terms = (first.mean - second.mean).square().sum() + first_trace + second.factor.square().sum()
    value = (terms - 2 * roots.sum()).item()
    # What is left of two equal sets is rounding error, of either sign.
    return value if value > 1e-7 * terms.item() else 0.0


def influence(generated: Features, reference: Features) -> torch.Tensor:
    """How much each sample moves the distance: 2c·(μ₁ − μ₂) + cᵀ(I − T)c, with c = x − μ₁.

    T = Bᵀ(BΣ₁Bᵀ)^-½ B is the optimal transport map from Σ₁ to Σ₂.
    """
    factor = reference.factor
    values, vectors = torch.linalg.eigh(factor @ generated.covariance @ factor.T)
    roots = _roots(values)
    half_map = factor.T @ (vectors[:, roots > 0] * roots[roots > 0].rsqrt())
    shift = generated.mean - reference.mean
    centred = (block - generated.mean for block in generated.blocks())
    values = torch.cat([2 * c @ shift + c.square().sum(1) - (c @ half_map).square().sum(1) for c in centred])
    return values - values.mean()


def extrapolate(generated: Features, reference: Features, value: float) -> float:
    """The line in 1/N through the whole set and the mean of its two halves, read at 1/N = 0."""
    assert generated.rows is not None
    halves = np.array_split(np.random.RandomState(SPLIT_SEED).permutation(len(generated.rows)), 2)
    at_half = np.mean([distance(Features(generated.rows[half], generated.device), reference) for half in halves])
    return float(2 * value - at_half)


def _is_small(features: Features) -> bool:
    return features.rows is not None and len(features.rows) <= features.rows.shape[1]


def _roots(eigenvalues: torch.Tensor) -> torch.Tensor:
    """Eigenvalues that are only rounding error would add up, through the root, to a visible bias."""
    floor = eigenvalues[-1].clamp(min=0) * torch.finfo(eigenvalues.dtype).eps
    return torch.where(eigenvalues > floor, eigenvalues, 0).sqrt()

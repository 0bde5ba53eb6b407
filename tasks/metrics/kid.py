"""The kernel distance (Bińkowski et al. 2018): unbiased MMD² under (x·y/d + 1)³, over random subsets.

Subsets are drawn as torch-fidelity draws them, with the generated set as its first input.
"""

import numpy as np
import torch
from torch import Tensor

from runner.contract.stages import Measured
from tasks.metrics import Evidence

BLOCK_ROWS = 1024
INFLUENCE_COLUMNS = 4096


def measure(evidence: Evidence) -> Measured:
    assert evidence.reference
    first, second = evidence.generated[0].tensor(), evidence.reference.tensor()
    second = second.to(first.dtype)
    options = evidence.options
    size = min(options["subset_size"], len(first), len(second))
    estimates = subset_estimates(first, second, options["subsets"], size, options["seed"])
    return Measured(
        value=estimates.mean().item(),
        per_sample=influence(first, second).tolist() if evidence.detailed and len(first) > 2 else None,
        is_influence=True,
        extra_variance=estimates.var().item() / len(estimates),
        details={"std": estimates.std(correction=0).item()},
        resolved={"subset_size": size},
    )


def subset_estimates(first: Tensor, second: Tensor, subsets: int, size: int, seed: int) -> Tensor:
    random = np.random.RandomState(seed)
    draws = np.array([[random.choice(len(s), size, replace=False) for s in (first, second)] for _ in range(subsets)])
    chosen = torch.as_tensor(draws, device=first.device)
    if max(len(first), len(second)) ** 2 > subsets * size**2:
        everyone = torch.ones(size, 1, dtype=torch.float64, device=first.device)
        return torch.cat([mmd(first[ours], second[theirs], everyone, everyone) for ours, theirs in chosen])
    # Smaller sets: the subsets overlap so much that one pass over the whole kernel is less work.
    members = [
        torch.zeros(len(rows), subsets, dtype=torch.float64, device=first.device).scatter_(0, chosen[:, side].T, 1)
        for side, rows in enumerate((first, second))
    ]
    return mmd(first, second, *members)


def block_estimate(first: Tensor, second: Tensor) -> float:
    """One estimate over both whole sets, all in float64. It may be negative."""
    everyone = (torch.ones(len(rows), 1, dtype=torch.float64, device=rows.device) for rows in (first, second))
    return mmd(first.double(), second.double(), *everyone).item()


def mmd(first: Tensor, second: Tensor, first_members: Tensor, second_members: Tensor) -> Tensor:
    """One estimate for each column of the 0/1 matrices that say which rows take part."""
    across = (first_members * _kernel_times(first, second, second_members)).sum(0)
    pairs = first_members.sum(0) * second_members.sum(0)
    return _within(first, first_members) + _within(second, second_members) - 2 * across / pairs


def _within(rows: Tensor, members: Tensor) -> Tensor:
    """The mean kernel of two different members. It is symmetric, so only strips above the diagonal are computed."""
    height = min(max(len(rows) // 8, 128), BLOCK_ROWS) if rows.device.type == "cpu" else BLOCK_ROWS
    total = torch.zeros_like(members[0])
    for start in range(0, len(rows), height):
        strip = _kernel(rows[start : start + height], rows[start:])
        strip[:, :height].triu_(1)
        total += (members[start : start + height] * (strip @ members[start:])).sum(0)
    return 2 * total / (members.sum(0) * (members.sum(0) - 1))


def influence(first: Tensor, second: Tensor) -> Tensor:
    """Twice the gap between a sample's mean kernel with its own set and with the reference."""
    random = np.random.RandomState(0)
    ours, theirs = (torch.as_tensor(random.permutation(len(s))[:INFLUENCE_COLUMNS]) for s in (first, second))
    is_column = torch.zeros(len(first), dtype=torch.float64, device=first.device)
    is_column[ours] = 1
    ones = torch.ones(INFLUENCE_COLUMNS, 1, dtype=torch.float64, device=first.device)
    own = _kernel_times(first, first[ours], ones[: len(ours)])[:, 0] - is_column * _kernel_diagonal(first)
    other = _kernel_times(first, second[theirs], ones[: len(theirs)])[:, 0]
    values = 2 * (own / (len(ours) - is_column) - other / len(theirs))
    return values - values.mean()


def _kernel_times(rows: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
    """K(rows, columns) @ weights, without ever holding K whole."""
    return torch.cat([_kernel(block, columns) @ weights for block in rows.split(BLOCK_ROWS)])


def _kernel(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows @ columns.T).double().div_(rows.shape[1]).add_(1).pow_(3)


def _kernel_diagonal(rows: Tensor) -> Tensor:
    squares = torch.cat([block.double().square().sum(1) for block in rows.split(BLOCK_ROWS)])
    return (squares / rows.shape[1] + 1) ** 3

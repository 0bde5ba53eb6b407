"""Precision and recall (Kynkäänniemi et al. 2019): the share of one set inside the other's neighbourhoods."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from runner.contract.stages import Measured
from tasks.metrics import Evidence

DISTANCES_AT_ONCE = 1 << 25


def measure(evidence: Evidence) -> Measured:
    assert evidence.reference
    sets = evidence.generated[0].tensor(), evidence.reference.tensor()
    covered, centres = sets if evidence.options["covered"] == "generated" else sets[::-1]
    progress = partial(evidence.stage.progress, "Finding neighbours")
    return Measured(value=coverage(covered.float(), centres.float(), evidence.options["neighbours"], progress))


def coverage(points: Tensor, centres: Tensor, neighbours: int, progress: Callable[[int, int], None]) -> float:
    """The share of `points` that some centre has within the distance to its k-th nearest other centre."""
    nearest = (
        block.topk(neighbours + 1, largest=False).values[:, -1]
        for block in _squared_distances(centres, centres, progress)
    )
    radii = torch.cat(list(nearest))
    inside = sum((block <= radii).any(1).sum() for block in _squared_distances(points, centres, progress))
    return int(inside) / len(points)


def _squared_distances(rows: Tensor, columns: Tensor, progress: Callable[[int, int], None]) -> Iterator[Tensor]:
    lengths = torch.linalg.vector_norm(columns, dim=1).square()
    for done, block in enumerate(blocks := rows.split(max(1, DISTANCES_AT_ONCE // len(columns)))):
        progress(done, len(blocks))
        own = torch.linalg.vector_norm(block, dim=1, keepdim=True).square()
        yield torch.addmm(lengths, block, columns.T, alpha=-2).add_(own)

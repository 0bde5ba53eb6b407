"""Precision and recall (Kynkäänniemi et al. 2019): the share of one set inside the other's neighbourhoods."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from runner.contract.stages import Measured
from tasks.metrics import Evidence

DISTANCES_AT_ONCE = 1 << 25

Progress = Callable[[int, int], None]


def measure(evidence: Evidence) -> Measured:
    """The two metrics read the same distances between the sets, so the first to be measured answers for both."""
    assert evidence.reference
    neighbours, covered = evidence.options["neighbours"], evidence.options["covered"]
    if (neighbours, covered) not in evidence.memo:
        sides = {covered, *(other["covered"] for other in evidence.siblings if other["neighbours"] == neighbours)}
        sets = evidence.generated[0].tensor().float(), evidence.reference.tensor().float()
        progress = partial(evidence.stage.progress, "Finding neighbours")
        evidence.memo.update(
            {(neighbours, s): share for s, share in coverage(*sets, neighbours, sides, progress).items()}
        )
    return Measured(value=evidence.memo[neighbours, covered])


def coverage(
    generated: Tensor, reference: Tensor, neighbours: int, sides: set[str], progress: Progress
) -> dict[str, float]:
    """For each of `sides`, the share of its points that lie within the radius of some point of the other set."""
    others = {"generated": reference, "reference": generated}
    radii = {side: _squared_radii(others[side], neighbours, progress) for side in sides}
    inside = {
        "generated": generated.new_zeros(len(generated)).bool(),
        "reference": reference.new_zeros(len(reference)).bool(),
    }
    for strip, distances in _strips(generated, reference, progress):
        if "generated" in sides:
            inside["generated"][strip] = (distances <= radii["generated"]).any(1)
        if "reference" in sides:
            inside["reference"] |= (distances <= radii["reference"][strip, None]).any(0)
    return {side: int(inside[side].sum()) / len(inside[side]) for side in sides}


def _squared_radii(points: Tensor, neighbours: int, progress: Progress) -> Tensor:
    """To each point's k-th nearest other. A strip above the diagonal serves both its rows and its columns."""
    nearest = torch.full((len(points), neighbours + 1), torch.inf, device=points.device)

    def note(rows: slice, distances: Tensor) -> None:
        best = distances.topk(min(neighbours + 1, distances.shape[1]), largest=False).values
        nearest[rows] = torch.cat([nearest[rows], best], 1).topk(neighbours + 1, largest=False).values

    for strip, distances in _strips(points, points, progress, upper=True):
        note(strip, distances)
        note(slice(strip.stop, None), distances[:, len(distances) :].T)
    return nearest[:, -1]


def _strips(
    rows: Tensor, columns: Tensor, progress: Progress, *, upper: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """Squared distances of some rows at a time: to all columns, or with `upper` to those from the diagonal on."""
    row_squares, column_squares = (torch.linalg.vector_norm(points, dim=1).square() for points in (rows, columns))
    height = max(1, min(DISTANCES_AT_ONCE // len(columns), max(len(rows) // 16, 128)))
    for start in range(0, len(rows), height):
        progress(start, len(rows))
        strip, taken = slice(start, start + height), slice(start if upper else 0, None)
        distances = torch.addmm(column_squares[taken], rows[strip], columns[taken].T, alpha=-2)
        yield strip, distances.add_(row_squares[strip, None])

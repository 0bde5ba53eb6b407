"""Cells: one schedule's metrics on one context, averaged over replicates and then seeds, beside its anchor's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from runner.clocks.density import Vector
from runner.contract.errors import IntegrityError
from runner.genode.objectives import objective_of
from runner.genode.panel import by_slot, check_pairing
from runner.genode.rows import Row

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Cell:
    row: Row
    # In the order of the objective's weights.
    metrics: Vector
    anchor: Vector

    @property
    def stratum(self) -> object:
        """ImageNet's classes weigh the same, however many contexts each has."""
        return self.row.get("class_id") if self.row["task"] == "imagenet64" else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def paired_cells(rows: list[Row]) -> list[Cell]:
    slots, remedy = by_slot(rows), "Each schedule needs the same seeds as its uniform anchor."
    for slot, row in slots.items():
        if slot.anchor not in slots:
            raise IntegrityError(f"{row.label}: its seed has no uniform anchor.", remedy)
        check_pairing(row, slots[slot.anchor])
    groups = grouped(rows, lambda row: (row["context_id"], row["solver"], row["nfe"], row["schedule_key"]))
    cells = []
    for key, own in groups.items():
        anchors = groups[(*key[:3], "uniform")]
        if missing := {row["seed"] for row in anchors} - {row["seed"] for row in own}:
            raise IntegrityError(f"{own[0].label}: its schedule_key has no row for the seed {min(missing)}.", remedy)
        cells.append(Cell(own[0], _mean_metrics(own), _mean_metrics(anchors)))
    return cells


def _mean_metrics(rows: list[Row]) -> Vector:
    names, by_seed = objective_of(rows[0]).weights, grouped(rows, lambda row: row["seed"]).values()
    means = [np.mean([[row["metrics"][name] for name in names] for row in own], axis=0) for own in by_seed]
    mean: Vector = np.mean(means, axis=0)
    return mean


def balanced_weights(cells: list[Cell]) -> Vector:
    """Each solver and NFE weighs the same, and within it each stratum."""
    keys = [((cell.row["solver"], cell.row["nfe"]), cell.stratum) for cell in cells]
    sizes = Counter(keys)
    strata = Counter(setting for setting, _ in sizes)
    return np.array([1 / (len(strata) * strata[key[0]] * sizes[key]) for key in keys])

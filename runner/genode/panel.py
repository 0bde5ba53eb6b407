"""Panel coverage: a report counts only if it pairs every validation case of the evidence, once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from runner.contract.errors import IntegrityError
from runner.contract.measurements import naming
from runner.genode.candidates import Candidate
from runner.genode.files import Context
from runner.genode.objectives import objective_of
from runner.genode.rows import TOLERANCE, Row, check_row, same_mass

SHARED_FIELDS = (
    *("task", "backbone", "split", "ensemble_size", "measurement_protocol", "backbone_binding", "image_objective"),
    *("molecule_feature_map", "reference_id", "sample_block"),
)
WHOLE_PANEL = "A report needs each validation row of its evidence once, unchanged."


class Slot(NamedTuple):
    context_id: str
    solver: str
    nfe: int
    seed: int
    schedule_key: str
    clock_replicate: int

    def __str__(self) -> str:
        return ", ".join(f"{field} {value!r}" for field, value in self._asdict().items())

    @property
    def anchor(self) -> "Slot":
        return self._replace(schedule_key="uniform", clock_replicate=0)


def by_slot(rows: Iterable[Row]) -> dict[Slot, Row]:
    slots: dict[Slot, Row] = {}
    for row in rows:
        slot = Slot._make(row.get(field, 0) for field in Slot._fields)
        if slot in slots:
            raise IntegrityError(f"{row.label} repeats {slots[slot].label}: {slot}.", "Keep one of them.")
        slots[slot] = row
    return slots


def check_pairing(row: Row, anchor: Row) -> None:
    for field in SHARED_FIELDS:
        if row.get(field) != anchor.get(field):
            raise IntegrityError(f"{row.label}: {field} differs from that of {anchor.label}.", WHOLE_PANEL)


def check_coverage(rows: list[Row], panel: list[Row], schedules: tuple[str, ...], replicates: int) -> None:
    """`panel` holds the evidence's validation anchors. Each needs a row for every schedule and replicate."""
    anchors, found = by_slot(panel), by_slot(rows)
    wanted = {
        slot._replace(schedule_key=schedule, clock_replicate=replicate): anchor
        for slot, anchor in anchors.items()
        for schedule in schedules
        for replicate in range(replicates)
    }
    for slot, row in found.items():
        if slot not in wanted:
            raise IntegrityError(f"{row.label} is outside the panel: {slot}.", WHOLE_PANEL)
        check_pairing(row, wanted[slot])
    drifts: dict[tuple[object, ...], list[float]] = defaultdict(list)
    for slot, anchor in wanted.items():
        if slot not in found:
            raise IntegrityError(f"The panel is incomplete: for {anchor.label}, no row has {slot}.", WHOLE_PANEL)
        if (row := found[slot]).is_anchor and row["metrics"] != found[slot.anchor]["metrics"]:
            raise IntegrityError(f"{row.label}: metrics differ between the anchor's replicates.", WHOLE_PANEL)
        for name in objective_of(anchor).weights if slot == slot.anchor else ():
            drifts[slot[:3], name].append(row["metrics"][name] - anchor["metrics"][name])
    for slot, anchor in anchors.items():
        for name in objective_of(anchor).weights:
            if abs(drift := fmean(drifts[slot.anchor[:3], name])) > TOLERANCE:
                raise IntegrityError(
                    f"{found[slot.anchor].label}: metrics.{name} is {drift:.3g} from that of {anchor.label}.",
                    "If the anchors were collected again, pass the earlier evidence as --calibration instead.",
                )


def check_panel(
    rows: list[Row], panel: list[Row], candidate: Candidate, contexts: Mapping[str, Context], replicates: int
) -> None:
    """The emitted rows cover the panel, and the candidate gives their clocks again."""
    for row in rows:
        check_row(row)
    check_coverage(rows, panel, ("uniform", candidate.role), replicates)
    draws = set()
    for row in (row for row in rows if not row.is_anchor):
        with naming(row.label):
            if row.get("selection_checkpoint_id") != candidate.checkpoint_id:
                raise IntegrityError("selection_checkpoint_id names another candidate.", WHOLE_PANEL)
            if candidate.is_stochastic and len(row.clocks) != row["ensemble_size"]:
                raise IntegrityError("sample_clocks is missing.", "A stochastic candidate draws for each member.")
            for clock in row.clocks:
                draw = clock["clock_seed"], clock["clock_request_id"]
                if candidate.is_stochastic and draw in draws:
                    raise IntegrityError("clock_request_id repeats an earlier draw's.", "Each needs its own.")
                draws.add(draw)
                if not same_mass(candidate.density(row, contexts[row["context_id"]], *draw), clock["density_mass"]):
                    raise IntegrityError(
                        "density_mass differs when it is drawn again.",
                        "A policy's randomness must come from `seed` and `request_id` alone.",
                    )

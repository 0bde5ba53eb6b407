"""Which samples a report shows. It ranks them all and embeds the extremes, so its size does not grow with the run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.report.thumbnails import locate, thumbnail
from runner.results.record import Record
from runner.text import number, shortened

MAX_PICTURES = 400
MAX_IN_A_VIEW = 24
MAX_PROMPT = 600

# By score and view: positions of samples, in the order to show them.
Orders = dict[str, dict[str, list[int]]]


@dataclass(frozen=True)
class Card:
    id: str
    prompt: str
    # Both have an entry for each run.
    pictures: list[str | None]
    scores: list[dict[str, str]]


@dataclass(frozen=True)
class Gallery:
    cards: list[Card]
    orders: Orders
    total: int


def gallery_of(records: Sequence[Record]) -> Gallery:
    """The samples that all of the runs have."""
    positions = [{id: position for position, id in enumerate(record.ids)} for record in records]
    ids = [id for id in records[0].ids if all(id in known for known in positions)]
    places = [np.array([known[id] for id in ids], np.intp) for known in positions]
    scores, orders = {}, {}
    for name, metric in records[0].evaluation.metrics.items():
        columns = [record.column(name) for record in records]
        found = [column[place] for column, place in zip(columns, places, strict=True) if column is not None]
        if len(found) == len(records):
            title = name if name in records[0].columns else f"{name} influence"
            scores[title] = np.array(found)
            orders[title] = _ranked(scores[title] * (1 if metric.direction == "lower" else -1))
    orders = _within_budget(orders or {"id": {"first": list(range(len(ids)))}}, len(ids), len(records))
    chosen = list(dict.fromkeys(sample for views in orders.values() for order in views.values() for sample in order))
    pictures = [_pictures(record, [ids[sample] for sample in chosen]) for record in records]
    described = [(record.rows, place) for record, place in zip(records, places, strict=True) if record.rows]
    cards = [
        Card(
            id=shortened(ids[sample], MAX_PROMPT),
            prompt=shortened(next((rows[at[sample]].get("prompt") or "" for rows, at in described), ""), MAX_PROMPT),
            pictures=[of_run[card] for of_run in pictures],
            scores=[
                {title: number(v) for title, table in scores.items() if not np.isnan(v := table[run, sample])}
                for run in range(len(records))
            ],
        )
        for card, sample in enumerate(chosen)
    ]
    card_of = {sample: card for card, sample in enumerate(chosen)}
    shown = {title: {view: [card_of[s] for s in order] for view, order in v.items()} for title, v in orders.items()}
    return Gallery(cards, shown, len(ids))


def _ranked(badness: NDArray[np.float32]) -> dict[str, list[int]]:
    """From a row for each run. Best and worst go by the last run."""
    keys = {"largest change": -np.ptp(badness, axis=0)} if len(badness) > 1 else {}
    keys |= {"best": badness[-1], "worst": -badness[-1]}
    return {view: np.argsort(key, kind="stable")[: np.isfinite(key).sum()].tolist() for view, key in keys.items()}


def _within_budget(orders: Orders, samples: int, runs: int) -> Orders:
    if samples * runs <= MAX_PICTURES:
        return orders
    views = sum(map(len, orders.values()))
    length = max(min(MAX_IN_A_VIEW, MAX_PICTURES // (runs * views)), 1)
    return {title: {view: order[:length] for view, order in views.items()} for title, views in orders.items()}


def _pictures(record: Record, ids: list[str]) -> list[str | None]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(thumbnail, map(locate(record, set(ids)).get, ids)))

"""Listing, fetching and verifying assets by name, Hub id or task."""

from contextlib import closing
from typing import Any, Literal

from runner.assets import Assets
from runner.assets.lock import Lock
from runner.assets.sources import HUB_ID, source_from_origin
from runner.catalog import anchored, builtin_catalog, load_task, unknown
from runner.catalog.models import AssetSource, Task
from runner.contract.errors import InputError, IntegrityError, ResourceError
from runner.options import Fetching, take
from runner.store import Store


def manage(
    action: Literal["list", "fetch", "verify"], names: list[str], tasks: list[str], **given: Any
) -> list[dict[str, Any]]:
    options = take(Fetching, given)
    known, wanted = dict(builtin_catalog().assets), list(names)
    for task in map(load_task, tasks):
        known |= anchored(task.assets, task.folder)
        wanted += _used_by(task)
    if action == "fetch" and not wanted:
        raise InputError("Nothing was named to fetch.", "Give asset names or Hub ids, or --task NAME.")
    with closing(Store()) as store:
        origins = {source.origin for source in known.values()}
        others = wanted or [origin for origin in Lock(options.lock, store).origins() if origin not in origins]
        known |= {name: _by_origin(name, known) for name in others if name not in known}
        assets = Assets(store, known, options)
        chosen = list(dict.fromkeys(wanted or known))
        if action == "verify" and not wanted:
            chosen = list(filter(assets.is_present, chosen))
        if action != "list":
            _check(assets, chosen, fetching=action == "fetch")
        return [_row(assets, name, verified=action != "list") for name in chosen]


def _by_origin(name: str, known: dict[str, AssetSource]) -> AssetSource:
    if "://" not in name and not HUB_ID.match(name):
        raise unknown("asset", name, known)
    return source_from_origin(name)


def _used_by(task: Task) -> list[str]:
    """With the task's default prompts. Metrics that need a reference count only where it brings one."""
    catalog = builtin_catalog()
    prompts = catalog.prompt_sets.get(task.prompts or "")
    sets = [name for name in (prompts.asset, prompts.reference, *prompts.shards[:1]) if name] if prompts else []
    metrics = [catalog.metrics[definition] for definition in task.metrics.values()]
    usable = [metric for metric in metrics if not metric.reference or sets or task.generate.reference_from]
    scorers = [name for metric in usable for e in metric.extractors for name in catalog.extractors[e].assets.values()]
    return [*task.generate.assets.values(), *sets, *scorers]


def _check(assets: Assets, names: list[str], *, fetching: bool) -> None:
    damaged, missing = [], []
    for name in names:
        try:
            if not ((fetching or assets.is_present(name)) and assets.fetch(name, rehash=True, repair=fetching)):
                missing.append(name)
        except IntegrityError as error:
            damaged.append(error)
    if damaged:
        raise IntegrityError(" ".join(e.cause for e in damaged), " ".join(e.remedy for e in damaged))
    if missing:
        raise ResourceError(
            f"These assets are not on this machine: {', '.join(missing)}.",
            f"With a network, run `runner assets fetch {' '.join(missing)}`.",
        )


def _row(assets: Assets, name: str, *, verified: bool) -> dict[str, Any]:
    source, pin = assets.known[name], assets.pin(name)
    state = "verified" if verified else "here" if assets.is_present(name) else "not fetched"
    size = sum(file.size for file in pin.files.values()) if pin else None
    return {"name": name, "state": state, "bytes": size, "source": source.origin, "licence": source.licence}

"""Published figures stand beside ours only where settings and metric weights match."""

from typing import Any

from runner.catalog.models import Published
from runner.results import Evaluation, PublishedRow
from runner.running.job import Job


def published_rows(job: Job, resolved: dict[str, Any], evaluation: Evaluation) -> list[PublishedRow]:
    facts = job.facts | {key: resolved[key] for key in ("generator", "size") if key in resolved}
    # A figure for another prompt set or kind of model is no near miss, and is not mentioned.
    return [
        _row(job, figure, facts, evaluation)
        for figure in job.task.published
        if all(figure.when[key] == facts.get(key) for key in figure.when.keys() & {"prompts", "generator"})
    ]


def _row(job: Job, figure: Published, facts: dict[str, Any], evaluation: Evaluation) -> PublishedRow:
    differs = [
        f"{key} is {facts.get(key)}, not {value}" for key, value in figure.when.items() if facts.get(key) != value
    ]
    differs += [f"the asset {name} was supplied" for name in job.set_asset_names if name in job.session.assets.supplied]
    differs += ["the reference set is your own"] if job.generating.reference else []
    values: dict[str, float] = {}
    other_weights = []
    for name, value in figure.values.items():
        if name in evaluation.metrics and evaluation.metrics[name].definition == job.task.metrics.get(name):
            weights = evaluation.protocol["metrics"][name]["weights"]
            if any(job.scorer.assets[asset].standing == "supplied" for asset in weights):
                other_weights.append(f"{name} ran on weights that are not known to be the published ones")
            elif not differs:
                values[name] = value
    return PublishedRow(
        label=figure.label, values=values or None, differs=differs + other_weights, notes=figure.differences
    )

"""Published figures stand beside ours only where settings and metric weights match."""

from typing import Any

from runner.results import Evaluation, PublishedRow
from runner.running.job import Job


def published_rows(job: Job, resolved: dict[str, Any], evaluation: Evaluation) -> list[PublishedRow]:
    assets, model = job.session.assets, job.model.roles.get("model")
    is_default = model in job.task.generate.assets.values() and model not in assets.supplied
    facts = job.options | {key: resolved[key] for key in ("generator", "size") if key in resolved}
    facts |= {
        "model": model if is_default and not job.finished_images else "another",
        "lora": "lora" in job.model.roles,
        "prompts": job.source.name,
        "samples": evaluation.protocol["samples"]["count"],
        "fid_protocol": job.scoring.fid_protocol,
    }
    others = [
        f"the asset {name} is not the published one"
        for name, a in job.scorer.assets.items()
        if a.standing == "supplied"
    ]
    others += [f"the asset {name} was supplied" for name in job.set_asset_names if name in assets.supplied]
    others += ["the reference set is your own"] if job.generating.reference else []
    rows = []
    # A figure for another prompt set or kind of model is no near miss, and is not mentioned.
    for figure in job.task.published:
        if any(figure.when.get(key, facts.get(key)) != facts.get(key) for key in ("prompts", "generator")):
            continue
        differs = [
            f"{key} is {facts.get(key)}, not {value}" for key, value in figure.when.items() if facts.get(key) != value
        ]
        values = {
            name: value
            for name, value in figure.values.items()
            if name in evaluation.metrics and evaluation.metrics[name].definition == job.task.metrics.get(name)
        }
        differs += others
        rows.append(
            PublishedRow(
                label=figure.label,
                values=None if differs else values,
                differs=differs,
                notes=figure.differences,
            )
        )
    return rows

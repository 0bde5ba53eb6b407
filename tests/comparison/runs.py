"""Run folders with chosen numbers, written as a run writes them."""

import json

import numpy as np

from runner.contract.samples import Sample
from runner.digests import digest_json
from runner.results import Counts, Evaluation, Metric
from runner.results.folder import RunFolder
from runner.scoring.intervals import interval

HIGHER = ("clip", "ssim", "is", "image_reward", "vqa")
HOSTILE = "=cmd|' /C calc'!A0 <img src=x onerror=alert(1)> **b** [l](http:x) `c` &amp; \"q\" \x1b[31m\n::error::]]>"


def normal(seed, count=200):
    return np.random.default_rng(seed).normal(size=count)


def make_run(folder, *, rows=None, model="a", sampler=None, seed=0, device="cpu", fields=None, **metrics):
    """A metric is its scores, or a dict of `Metric` fields with an optional `influence`."""
    columns = {
        f"{name}_influence" if isinstance(given, dict) else name: values
        for name, given in metrics.items()
        if (values := given.get("influence") if isinstance(given, dict) else given) is not None
    }
    count = len(rows or next(iter(columns.values()), range(200)))
    rows = [{"id": f"{n:05d}", "seed": n, "prompt": f"prompt {n}"} | (rows[n] if rows else {}) for n in range(count)]
    groups = [Sample(row["id"], metadata=row.get("metadata"), group=row.get("group")).cluster for row in rows]

    def metric(name, given):
        known = given if isinstance(given, dict) else {"value": float(np.mean(given)), "influence": given}
        ci95 = interval(known["value"], known["influence"], groups) if "influence" in known else None
        described = {"definition": name, "summary": name, "direction": "higher" if name in HIGHER else "lower"}
        return Metric(**described | {"ci95": ci95, "count": count, "comparable": True} | known)

    protocol = {
        "metrics": {name: {"definition": name, "weights": {}} for name in metrics},
        "samples": {"count": count, "seed": seed},
        "reference": {"digest": "r"},
        "sampler": {"steps": 20, "guidance": 4.5} | (sampler or {}),
    }
    stage = {"lock": "l", "versions": {"torch": "2"}, "seconds": 3.0}
    described = {
        "task": "sana",
        "protocol": protocol,
        "protocol_hash": digest_json(protocol),
        "subject": {"model": {"digest": model}, "images": {"digest": digest_json([model, protocol])}},
        "provenance": {"backend": "local", "device": device, "stages": {"generate": stage}},
        "counts": Counts(requested=count, scored=count),
        "metrics": {name: metric(name, given) for name, given in metrics.items()},
    }
    scored = (row | {name: float(values[n]) for name, values in columns.items()} for n, row in enumerate(rows))
    with RunFolder(folder).claim({"settings": {}}):
        RunFolder(folder).finish(Evaluation(**described | (fields or {})), scored)
    return folder


def edit(folder, field, value):
    """Set a dotted field of metrics.json."""
    result = place = json.loads((folder / "metrics.json").read_text())
    *path, last = field.split(".")
    for key in path:
        place = place[key]
    place[last] = value
    (folder / "metrics.json").write_text(json.dumps(result))


def make_large_runs(folder, count, picture=None):
    """Two runs with five metrics and long prompts. With `picture`, every sample has that file as its image."""
    rows = [{"id": f"{n:040x}", "prompt": f"{n} " + "a long prompt " * 12, "image": "one.png"} for n in range(count)]
    for shift, name in enumerate("ab"):
        scores = {m: normal(i, count) + normal(9 + i + shift, count) / 5 for i, m in enumerate(("clip", "vqa", "ssim"))}
        fid = {"value": 20 + shift, "influence": 50 * normal(shift, count), "details": {"extrapolated": 18 + shift}}
        kid = {"value": 0.01, "influence": normal(5 + shift, count) / 10}
        make_run(folder / name, rows=rows, model=name, fid=fid, kid=kid, **scores)
        if picture:
            picture.save(folder / name / "one.png")
    return folder / "a", folder / "b"

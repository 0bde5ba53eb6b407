"""The score stage, run in this process on folders."""

import tomllib

from runner.contract.samples import Content, Sample
from runner.contract.stages import Decoding, Extraction, Measure, ScoreOutputs, ScoreSettings
from runner.digests import digest_file
from tasks import score
from tests.command import ROOT

TABLES = tomllib.loads((ROOT / "manifests" / "metrics.toml").read_text())


def entry(kind, name):
    found = TABLES[kind][name]
    return entry(kind, found["like"]) | found if "like" in found else found


def extraction(name, **options):
    found = entry("extractors", name)
    fields = {key: found[key] for key in ("entry", "reads", "assets") if key in found}
    return Extraction(options=found.get("options", {}) | options, **fields)


def assets_in(stand_ins):
    return {path.stem: path for path in (stand_ins / "assets").iterdir()} | {"bert-tokenizer": stand_ins / "bert"}


def listed(folder, prompts=None):
    files = sorted(folder.iterdir())
    return [
        Sample(file.stem, prompt, content=Content(str(file), digest_file(file)))
        for file, prompt in zip(files, prompts or [None] * len(files), strict=True)
    ]


def run_score(make_stage, assets, names, generated, reference=(), fid_protocol="pytorch-fid", **settings):
    metrics = {name: entry("metrics", name) for name in names}
    used = {extractor for metric in metrics.values() for extractor in metric["extractors"]}
    request = ScoreSettings(
        extractors={n: extraction(n, **({"fid_protocol": fid_protocol} if n == "inception" else {})) for n in used},
        metrics={
            name: Measure(
                entry=metric.get("entry", "tasks.metrics.mean"),
                compares_sets="reference" in metric,
                **{key: metric[key] for key in ("extractors", "options", "pooled", "minimum") if key in metric},
            )
            for name, metric in metrics.items()
        },
        decoding={"generated": Decoding(), "reference": Decoding()},
        **settings,
    )
    stage = make_stage(assets, request.model_dump(), generated=generated, reference=list(reference))
    return ScoreOutputs.model_validate(score.run(stage))

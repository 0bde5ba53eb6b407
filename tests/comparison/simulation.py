"""How often the intervals, verdicts and gate are right, over the pairs of runs that trials.py makes."""

import json
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import norm

from runner.comparison.gap import gaps_between
from runner.comparison.gates import judge
from runner.results import Counts, Evaluation, Metric
from runner.results.record import Record
from runner.scoring.intervals import interval
from tests import inside

EQUAL = {
    "mean, 12 samples": {"metric": "mean", "samples": 12},
    "mean, paired": {"metric": "mean", "samples": 200, "correlation": 0.9},
    "mean, groups of 4": {"metric": "mean", "samples": 200, "group_size": 4},
    "KID": {"metric": "kid", "samples": 100, "reference": 100},
    "KID, subsets, paired": {"metric": "kid", "samples": 200, "subset_size": 40, "correlation": 0.95, "reference": 200},
    "FID": {"metric": "fid", "samples": 160, "dimensions": 32},
    "FID, paired": {"metric": "fid", "samples": 600, "dimensions": 32, "correlation": 0.9},
}
UNLIKE = {
    f"{samples} samples": {"metric": "fid", "samples": samples, "dimensions": 64, "unlike": True}
    for samples in (100, 140, 400)
}


def simulate(settings, trials):
    """For each named setting, its pairs of records."""
    with tempfile.TemporaryDirectory() as folder:
        asked = json.dumps([setting | {"trials": trials} for setting in settings.values()])
        command = [inside.python_of("scorer"), "-m", "tests.comparison.trials", asked, f"{folder}/pairs"]
        subprocess.run(command, cwd=inside.ROOT, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}, check=True)
        found = pickle.loads(Path(folder, "pairs").read_bytes())
    return {
        name: [[_record(setting, measured) for measured in pair] for pair in pairs]
        for (name, setting), pairs in zip(settings.items(), found, strict=True)
    }


def _record(setting, measured):
    count, values = setting["samples"], measured["per_sample"]
    clusters = [str(n // setting.get("group_size", 1)) for n in range(count)]
    ci95 = interval(measured["value"], values, clusters, measured["extra_variance"], skewed=measured["is_influence"])
    metric = Metric(**measured, ci95=ci95, definition="", summary="", direction="lower", count=count, comparable=True)
    empty = {"task": "", "protocol": {}, "protocol_hash": "", "subject": {}, "provenance": {}}
    evaluation = Evaluation(**empty, counts=Counts(requested=count, scored=count), metrics={"m": metric})
    return Record(Path(), evaluation, list(map(str, range(count))), clusters, {"m": values})


def rates(pairs):
    """Width is that of the intervals over the width that the trials' own scatter asks for."""
    gaps = [gaps_between(*pair)["m"] for pair in pairs]
    runs = [record.evaluation.metrics["m"] for pair in pairs for record in pair]
    values, differences = [run.value for run in runs], [gap.difference for gap in gaps]

    def coverage_and_width(intervals, expected, estimates):
        low, high = np.transpose(intervals)
        ideal = 2 * norm.ppf(0.975) * np.std(estimates)
        return np.mean((low <= expected) & (expected <= high)), np.mean(high - low) / ideal

    single = coverage_and_width([run.ci95 for run in runs], np.mean(values), values)
    paired = coverage_and_width([gap.interval() for gap in gaps], 0, differences)
    return {
        "coverage": single[0],
        "width": single[1],
        "difference coverage": paired[0],
        "difference width": paired[1],
        "false alarms": np.mean([judge(gap, 0, 1, gap.base.count).outcome != "passed" for gap in gaps]),
    }


def rankings(pairs):
    """The share of trials in which one model is called better or worse: by the interval alone, and by the verdict."""
    gaps = [gaps_between(*pair)["m"] for pair in pairs]
    return {
        "by the interval": np.mean([abs(gap.difference) > gap.spread.margin() for gap in gaps]),
        "by the verdict": np.mean([gap.verdict in ("better", "worse") for gap in gaps]),
    }

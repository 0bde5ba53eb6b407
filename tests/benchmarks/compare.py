"""Comparing large runs, the size of reports and baselines, and the intervals in simulation."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.benchmarks.timing import RUNNER, median_seconds, size, timed
from tests.comparison import simulation
from tests.comparison.runs import make_large_runs


def speed(folder):
    first, second = make_large_runs(folder / "large", 50_000)
    seconds = median_seconds([*RUNNER, "compare", first, second, "--fail-if-worse=clip"], runs=5)
    print(f"compare, two runs of 50,000 samples and 5 metrics: {seconds:.2f} s")
    timed([*RUNNER, "baseline", first, folder / "baseline.json"])
    print(f"their baseline: {(folder / 'baseline.json').stat().st_size / 1e6:.1f} MB")
    # Noise at a thumbnail's own size compresses worst.
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8))
    runs = make_large_runs(folder / "pictured", 30_000, noise)
    for title, given in (("one run", runs[:1]), ("two runs", runs)):
        seconds, _ = timed([*RUNNER, "report", *given, "--output", folder / "report.html", "--overwrite"])
        print(f"report, {title} of 30,000: {(folder / 'report.html').stat().st_size / 1e6:.1f} MB, {seconds:.1f} s")


def intervals():
    trials = size("TRIALS", 1000, 1000)
    for settings, summary in ((simulation.EQUAL, simulation.rates), (simulation.UNLIKE, simulation.rankings)):
        for name, pairs in simulation.simulate(settings, trials).items():
            print(f"{name}: " + ", ".join(f"{what} {rate:.3f}" for what, rate in summary(pairs).items()), flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder))
    intervals()

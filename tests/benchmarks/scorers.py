"""Each per-sample scorer beside its library, called as its README does."""

from tests.benchmarks.timing import DEVICE, run_inside


def main():
    run_inside("scorer", "scorers.py", DEVICE.kind)

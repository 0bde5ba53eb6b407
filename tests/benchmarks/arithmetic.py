"""FID, KID, precision and recall from features, beside torch-fidelity's functions."""

from tests.benchmarks.timing import DEVICE, run_inside, size


def main():
    largest = size("FEATURES", 10_000, 50_000)
    run_inside("scorer", "arithmetic.py", DEVICE.kind, largest // 10, largest)

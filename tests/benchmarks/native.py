"""rfpp's CIFAR-10 network with random weights: `run`'s batches beside one image at a time, as GenODE solves.

BENCH_RFPP names a checkout of sangyun884/rfpp.
"""

import os

from runner.catalog import load_task
from tests.benchmarks.timing import DEVICE, run_inside, size


def main():
    if not (checkout := os.environ.get("BENCH_RFPP")):
        print("Skipped: set BENCH_RFPP to a checkout of rfpp.")
        return
    stage = load_task("cifar10").generate
    run_inside("generator", "native.py", checkout, DEVICE.kind, size("BATCH", stage.cpu_batch, stage.gpu_batch))

"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runner.hardware import choose_device
from tests import inside

RUNNER = [Path(sys.executable).with_name("runner")]
DEVICE = choose_device("auto", apple_gpu_reachable=False)
ON_GPU = DEVICE.kind == "cuda"


def size(name, on_cpu, on_gpu):
    """A size that BENCH_<NAME> can change."""
    return int(os.environ.get(f"BENCH_{name}", on_gpu if ON_GPU else on_cpu))


def timed(command, **options):
    """Seconds for the whole process, and what it printed."""
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, **options)
        seconds = time.perf_counter() - started
        errors.seek(0)
        if done.returncode:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
    return seconds, done.stdout


def median_seconds(command, runs=9, **options):
    return statistics.median(timed(command, **options)[0] for _ in range(runs))


def run_inside(environment, script, *arguments):
    variables = inside.variables(environment) | {"STAND_INS": str(inside.stand_ins(environment))}
    path = Path(__file__).parent / "inside" / script
    subprocess.run([inside.python_of(environment), path, *map(str, arguments)], env=variables, check=True)


def stand_in_inception():
    return inside.stand_ins("scorer") / "assets" / "inception.pth"

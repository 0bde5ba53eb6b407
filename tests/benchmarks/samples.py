"""Planning, merging and scoring as a run grows, with a generator and a metric that cost next to nothing."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import inside
from tests.benchmarks.timing import size
from tests.command import ROOT

MODEL = """
import hashlib, numpy
def generate(samples):
    return [numpy.frombuffer(hashlib.shake_128(b"%d" % s.seed).digest(192), "uint8").reshape(8, 8, 3) for s in samples]
"""
# The host's own peak, without its stages.
HOST = """
import resource, runner
options = {"model": "model.py", "prompts": "prompts.txt", "batch_size": 256, "shards": 2, "output": "run"}
runner.run("sana", metrics=%r, python=%r, **options)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
# Each phase ends when that file is written.
ENDS = {
    "planning": "stages/generate/shard-1/request.json",
    "generating": "stages/generate/shard-*/result.json",
    "merging": "stages/score/shard-1/request.json",
    "scoring": "stages/score/result.json",
    "result and report": "report.html",
}


def measure(count, folder):
    (folder / "model.py").write_text(MODEL)
    (folder / "prompts.txt").write_text("".join(f"a photo of {n} red boats in a harbour\n" for n in range(count)))
    pythons = {name: str(inside.python_of(name)) for name in ("generator", "scorer")}
    program = HOST % (str(ROOT / "examples/sharpness.py"), pythons)
    began = before = time.time()
    variables = os.environ | {"RUNNER_HOME": str(folder / "home")}
    peak = subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=variables)
    assert json.loads((folder / "run/metrics.json").read_text())["counts"]["scored"] == count
    print(f"{count:,} samples: {time.time() - began:.1f} s, host {int(peak) / 1e9:.2f} GB", end="")
    for phase, pattern in ENDS.items():
        ended = max(file.stat().st_mtime for file in (folder / "run").glob(pattern))
        print(f"; {phase} {ended - before:.1f} s", end="", flush=True)
        before = ended
    print()


def main():
    largest = size("SAMPLES", 500_000, 500_000)
    for count in (largest // 10, largest):
        with tempfile.TemporaryDirectory() as folder:
            measure(count, Path(folder))

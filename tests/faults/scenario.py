"""A small run with every kind of stage, and what must hold once it has been broken and run again."""

import json
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil
from PIL import Image

from tests import inside
from tests.command import Command, rows_of
from tests.pictures import picture

SAMPLES, BATCH, SIDE = 48, 2, 128
# One is being generated, and two are being written.
IN_FLIGHT = 3
MODEL = f"""
import os, time
import numpy

def generate(samples):
    with open("output/calls.txt", "a") as calls:
        print(samples[0].id, file=calls)
    if samples[0].id == "024":
        while os.path.exists("output/hang"):
            time.sleep(0.02)
        if os.path.exists("output/hog"):
            hoard = b"x" * (1 << 30)
    time.sleep(0.02)
    return [numpy.random.default_rng(sample.seed).random(({SIDE}, {SIDE}, 3)) for sample in samples]
"""


def write_inputs(folder):
    (folder / "real").mkdir(parents=True)
    for index in range(SAMPLES):
        deep = np.asarray(picture(index, SIDE).convert("L")).astype(np.uint16) * 11
        Image.fromarray(deep).save(folder / f"real/{index:03d}.tif")
    (folder / "prompts.csv").write_text("id,prompt\n" + "".join(f"{n:03d},picture {n}\n" for n in range(SAMPLES)))
    (folder / "model.py").write_text(MODEL)
    return folder


class Scenario:
    """It has a store of its own, so that no cache hides a loss."""

    def __init__(self, inputs, folder, backend, *options):
        folder.mkdir(exist_ok=True)
        self.backend, self.cli, self.home, self.output = backend, Command(folder), folder / "home", folder / "run"
        self.cli.variables |= {"RUNNER_HOME": str(self.home), "OMP_NUM_THREADS": "1"}
        self.stage = self.output / "stages/generate"
        self.arguments = ["run", "--task=sana", f"--model={inputs}/model.py", f"--prompts={inputs}/prompts.csv"]
        self.arguments += [f"--reference={inputs}/real", "--stretch=0:3000", "--metrics=ssim", "--keep-images=40"]
        self.arguments += [f"--batch-size={BATCH}", "--device=cpu", f"--backend={backend}", "--output=run", *options]
        if backend == "local":
            self.arguments += [f"--python={name}={inside.python_of(name)}" for name in ("generator", "scorer", "geo")]

    def start(self, *options):
        return self.cli.start(*self.arguments, *options)

    def run(self, *options, expect=0):
        return self.cli(*self.arguments, *options, expect=expect)

    def trap(self, name):
        """Make the model `hang` or `hog` half way, from the next start until the returned file is removed."""
        self.stage.mkdir(parents=True, exist_ok=True)
        if not (self.output / "plan.json").exists():
            (self.output / "plan.json").write_text('{"settings": {}}')
        (self.stage / name).touch()
        return self.stage / name

    def calls(self):
        with suppress(FileNotFoundError):
            return (self.stage / "calls.txt").read_text().split()
        return []

    def outcome(self):
        result = json.loads((self.output / "metrics.json").read_text())
        images = {path.name: path.read_bytes() for path in (self.output / "images").iterdir()}
        return result | {"provenance": None, "images": images, "rows": rows_of(self.output)}

    def workers(self):
        """The processes that work in this folder, in containers too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_stage = process.environ().get("RUNNER_SERVE")
                if is_stage and any(map(self._is_ours(process), ("output", "cache"))):
                    found.append(process)
        return found

    def _is_ours(self, process):
        ours = [self.output / "stages" / name for name in ("rehearse", "generate", "score")] + [*self.home.glob("*/*")]
        return lambda name: any(path.exists() and path.samefile(f"/proc/{process.pid}/cwd/{name}") for path in ours)

    def containers(self, engine):
        listed = engine.api.containers(all=True, filters={"label": "runner.stage"})
        return [container for container in listed if str(self.home) in container["Labels"]["runner.stage"]]

    def check(self, unbroken, breaks, engine=None):
        """`breaks`: how many stage processes were cut short while generating."""
        assert self.outcome() == unbroken
        assert len(self.calls()) <= SAMPLES // BATCH + IN_FLIGHT * breaks, Counter(self.calls())
        assert (self.output / "report.html").read_text().rstrip().endswith("</html>")
        assert not [*self.output.rglob(".*.partial"), *self.output.rglob("new-cache"), *self.output.rglob("batches")]
        assert not self.workers()
        assert not (engine and self.containers(engine))


def wait_for(condition, process=None, seconds=120):
    """False where the process ends first."""
    deadline = time.monotonic() + seconds
    while not condition():
        if process and process.poll() is not None:
            return False
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return True

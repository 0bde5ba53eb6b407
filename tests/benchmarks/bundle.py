"""What a bundle costs beside the disk and SHA-256, for one large file and many small ones; and Apptainer's start."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from runner.contract.errors import ResourceError
from runner.contract.messages import Request
from runner.options import Setup, take
from runner.session import Session
from runner.store import Store
from tests.benchmarks.timing import size, timed
from tests.bundle.measuring import measured, show_bounds

BUNDLE = [sys.executable, "-m", "tests.bundle.empty_environments", "bundle"]
TASK = 'summary = ""\n[generate]\ngenerator = "none"\n[measures.none]\nsummary = ""\ndirection = "lower"\n'


def round_trip(folder, files, blocks):
    (folder / "task.toml").write_text(TASK)
    (model := folder / "model").mkdir()
    for number in range(files):
        with (model / f"{number:08d}.bin").open("wb") as opened:
            opened.writelines(blocks(number))
    os.sync()
    file, options = folder / "lab.bundle", [f"--task={folder}/task.toml", f"--model={model}", "--backend=local"]
    timed([*BUNDLE, "create", file, *options])  # Fetches the runner's wheels, and hashes the model as a run would.
    file.unlink()
    measured("create", [*BUNDLE, "create", file, *options], file)
    measured("verify", [*BUNDLE, "verify", file], file)
    measured("install", [*BUNDLE, "install", file], file, env=os.environ | {"RUNNER_HOME": str(folder / "site")})


def apptainer_start(folder):
    (folder / "empty.py").write_text("def run(stage): return {}")
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": "apptainer"}))
        session.provide([], [geo := session.environment("geo")])
        started = time.perf_counter()
        with session.worker(geo, folder / "out", {}, {"empty.py": folder / "empty.py"}) as worker:
            worker.ask(Request(entry="empty"))
        return time.perf_counter() - started


def main():
    block, megabytes, files = os.urandom(1 << 20), size("MEGABYTES", 4000, 4000), size("FILES", 20_000, 20_000)
    with tempfile.TemporaryDirectory() as name:
        show_bounds(folder := Path(name))
        for count, blocks in ((1, lambda _: [block] * megabytes), (files, lambda n: [b"%08d" % n, block[:2000]])):
            print(f"A model of {count:,} files", flush=True)
            (folder / "trip").mkdir()
            round_trip(folder / "trip", count, blocks)
            shutil.rmtree(folder / "trip")
        try:
            seconds = statistics.median(apptainer_start(folder) for _ in range(9))
        except ResourceError as error:
            print(f"apptainer: not measured. {error.cause}")
        else:
            print(f"a stage that does nothing, apptainer: {seconds:.2f} s")

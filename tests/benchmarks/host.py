"""What the host costs: `--help`, and the time that it adds to a stage."""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from runner.contract.errors import ResourceError
from runner.contract.messages import Request
from runner.options import Setup, take
from runner.session import Session, mounted
from runner.store import Store
from tests.benchmarks.timing import RUNNER, median_seconds


def empty_stage(backend, folder):
    """Verify the demo's assets, mount them, start a worker, get a result from it, and clean up."""
    started = time.perf_counter()
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": backend}))
        environment = session.environment("scorer")
        assets = session.provide(["ddpm-cifar10", "vgg16", "dinov2-small"], [environment])
        with session.worker(environment, folder / "out", assets, {"empty.py": folder / "empty.py"}) as worker:
            worker.ask(Request(entry="empty", assets=mounted(assets)))
    return time.perf_counter() - started


def main():
    print(f"runner --help: {median_seconds([*RUNNER, '--help']):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").write_text("def run(stage): return {}")
        for backend in ("local", "docker"):
            try:
                seconds = statistics.median(empty_stage(backend, Path(folder)) for _ in range(9))
            except ResourceError as error:
                print(f"{backend}: not measured. {error.cause}")
            else:
                print(f"a stage that does nothing, {backend}: {seconds:.2f} s")

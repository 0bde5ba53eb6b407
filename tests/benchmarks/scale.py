"""Time and memory as sets grow, with networks so cheap that only our own work shows."""

import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests import inside
from tests.benchmarks.fid import two_folders
from tests.benchmarks.timing import RUNNER, size, timed

TRIVIAL_MODEL = """
import numpy
def generate(samples):
    return [numpy.random.default_rng(sample.seed).integers(0, 256, (32, 32, 3), "uint8") for sample in samples]
"""


def measured(command, **options):
    """Seconds, and the peak of the memory of all processes together, with shared pages counted once."""
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.2):
            try:
                peak = max(peak, sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True)))
            except psutil.Error:
                continue

    threading.Thread(target=watch).start()
    try:
        return f"{timed(command, **options)[0]:.1f} s, {peak / 1e9:.2f} GB"
    finally:
        done.set()


def main():
    clip = inside.stand_ins("scorer") / "clip-wide"
    common = ["--backend=local", "--batch-size=64", f"--asset=clip-b32={clip}"]
    largest = size("SCALE", 100_000, 100_000)
    for total in (largest // 10, largest):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *RUNNER,
                "score",
                *two_folders(Path(folder), 32, "png", total // 2),
                "--metrics=fd_clip",
                *common,
            ]
            print(f"score, {total:,} images, 2,048 features: {measured(command)}", end="; ")
            print(f"repeat {timed(command)[0]:.2f} s", flush=True)
    for count in (100, largest * 3 // 10):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.py").write_text(TRIVIAL_MODEL)
            Path(folder, "p.txt").write_text("".join(f"{time.time()} {n}\n" for n in range(count)))
            command = [*RUNNER, "run", "--task=sana", "--model=model.py", "--prompts=p.txt", "--size=32"]
            options = ["--metrics=clip_pixelmodel", "--keep-images=10", f"--asset=clip-b32={clip}"]
            print(f"run, {count:,} prompts: {measured([*command, *common[:2], *options], cwd=folder)}", flush=True)

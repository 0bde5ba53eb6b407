"""The commands that start no stage, and Python's import, beside an interpreter that does nothing."""

import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import RUNNER, median_seconds, timed
from tests.pictures import picture_folder

COMMANDS = (
    *("--help", "tasks", "metrics", "clock late_p_2 --nfe 8", "assets", "images", "doctor"),
    *("gc --max-size 1TB --dry-run", "run --task demo --help", "run --task demo --dry-run"),
    *(
        "score a b --metrics ssim",
        "score a b --metrics ssim --backend local",
        "compare one two",
        "baseline one b.json --update",
    ),
    "report one --output one.html --overwrite",
)


def main():
    print(f"python -c pass: {median_seconds([sys.executable, '-c', 'pass']):.2f} s")
    print(f"from runner import score: {median_seconds([sys.executable, '-c', 'from runner import score']):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate("abc"):
            picture_folder(Path(folder, name), range(200 * index, 200 * index + 200))
        for generated, output in (("a", "one"), ("c", "two")):
            timed([*RUNNER, "score", generated, "b", "--metrics=ssim", "--output", output], cwd=folder)
        for command in COMMANDS:
            print(f"runner {command}: {median_seconds([*RUNNER, *command.split()], 5, cwd=folder):.2f} s", flush=True)

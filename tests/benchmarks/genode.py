"""Forecasts, molecules and a report beside GenODE's own loops, on the CPU.

BENCH_GENODE names a checkout of pixelhero98/GenODE-Inference at commit 117c2a5.
"""

import os
import subprocess
from pathlib import Path

from uv import find_uv_bin

from tests import inside

COMPARISONS = ("weather", "traffic", "solar", "molecule", "report")
SCIPY = "scipy==1.17.1"


def main():
    if not (checkout := os.environ.get("BENCH_GENODE")):
        print("Skipped: set BENCH_GENODE to a checkout of GenODE.")
        return
    python, variables = inside.python_of("generator"), inside.variables("generator")
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", python, "--no-deps", SCIPY, "--target"]
    scipy = inside.made_once("scipy", SCIPY.encode(), lambda folder: subprocess.run([*install, folder], check=True))
    variables["PYTHONPATH"] += f"{os.pathsep}{scipy}{os.pathsep}{Path(checkout, 'src').absolute()}"
    for name in os.environ.get("BENCH_COMPARISONS", ",".join(COMPARISONS)).split(","):
        subprocess.run([python, Path(__file__).parent / "inside" / "genode_loops.py", name], env=variables, check=True)

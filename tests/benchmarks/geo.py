"""Preparing fMoW references beside the published reader's method, and the memory of a 241-megapixel scene."""

import os
import sys
import tempfile
from pathlib import Path

from tests import inside
from tests.benchmarks.scale import measured
from tests.benchmarks.timing import size, timed

SCRIPT = Path(__file__).parent / "inside" / "geo.py"
PREPARE = """
import sys, pathlib, contextlib
from runner.contract.stages import Decoding, PrepareSettings
from runner.options import Setup
from runner.scoring.rasters import prepare
from runner.session import Session
from runner.sets import open_set
from runner.store import Store
rule = PrepareSettings(square=512 if sys.argv[2] == "flowsat" else None, decoding=Decoding(stretch="percentile"))
with contextlib.closing(Store()) as store:
    session = Session(store, Setup(backend="local", no_cache=True))
    done = prepare(session, open_set(store, pathlib.Path(sys.argv[1])), rule)
assert done.prepared == {"stretch": done.count}, done
"""


def main():
    geo = {"env": inside.variables("geo")}
    script, count = [inside.python_of("geo"), SCRIPT], size("SCENES", 120, 400)
    for compression in ("none", "lzw"):
        with tempfile.TemporaryDirectory() as folder:
            timed([*script, "write", folder, count, 2400, compression], **geo)
            os.sync()
            ours, _ = timed([sys.executable, "-c", PREPARE, folder, "flowsat"])
            theirs, _ = timed([*script, "read", folder], **geo)
        print(f"{count} scenes of 5 megapixels, compression {compression}:", end=" ")
        print(f"runner {ours:.1f} s, whole-image NumPy {theirs:.1f} s, {theirs / ours:.2f}×", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        timed([*script, "write", folder, 1, 16600, "none"], **geo)
        for rule in ("flowsat", "general"):
            print(f"241 megapixels, {rule} rule: {measured([sys.executable, '-c', PREPARE, folder, rule])}", flush=True)

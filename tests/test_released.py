"""Files that commit 6a9d1ba wrote, in format 1: a run of `demo`, its baseline, a lock, and a statistics header."""

import json
import re
import shutil

import numpy as np
import pytest

from runner.assets.lock import Lock
from runner.sets import open_set
from tests.command import ROOT, rows_of

RELEASED = ROOT / "tests" / "released"


def test_a_result_and_its_baseline_compare_and_render(cli):
    table = cli("compare", RELEASED / "baseline.json", RELEASED / "run", "--fail-if-worse=ssim").stdout
    assert re.search(r"ssim +higher +0.9543 +0.9543 ", table)
    cli("report", RELEASED / "run", "--output=report.html")
    assert (cli.folder / "report.html").read_text().count("data:image/png") == 3


def test_a_lock_keeps_its_pins(store):
    pin = Lock(RELEASED / "runner.lock", store).find("facebook/dinov2-small", anywhere=False)
    assert pin.model_dump() == json.loads((RELEASED / "runner.lock").read_text())["assets"]["facebook/dinov2-small"]


def test_statistics_keep_their_protocol(store, tmp_path):
    """The arrays take 33 MB, so these stand in for them."""
    header = (RELEASED / "statistics-header.json").read_text()
    np.savez(tmp_path / "old.npz", runner=header, mu=np.zeros(2048), sigma=np.eye(2048))
    assert open_set(store, tmp_path / "old.npz").header == json.loads(header)


@pytest.mark.slow
def test_a_result_takes_another_metric(cli):
    run = shutil.copytree(RELEASED / "run", cli.folder / "run")
    cli("score", run, "--add", "--metrics", ROOT / "examples/sharpness.py", "--backend=local")
    rows = rows_of(run)
    assert all(row.pop("sharpness") > 0 for row in rows)
    assert rows == rows_of(RELEASED / "run")

"""The real DDPM, LPIPS-VGG and DINOv2, through each backend and each way of installing."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image
from uv import find_uv_bin

from tests.command import ROOT, Command, rows_of, values_of

pytestmark = pytest.mark.slow
SMALL = ["run", "--task=demo", "--samples=3", "--reference-steps=8", "--device=cpu"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    cli = Command(tmp_path_factory.mktemp("demo"))
    table = cli(*SMALL, "--steps=2", "--backend=local", "--output=run").stdout
    return cli.folder / "run", table, json.loads((cli.folder / "run/metrics.json").read_text())


def test_it_leaves_a_table_metrics_rows_and_images(first):
    folder, table, result = first
    assert list(result["metrics"]) == ["lpips", "ssim", "kid"]
    assert f"{result['metrics']['lpips']['value']:.4f}" in table
    rows = rows_of(folder)
    assert sum(row["lpips"] for row in rows) / 3 == pytest.approx(result["metrics"]["lpips"]["value"])
    assert len({Image.open(folder / row["image"]).tobytes() for row in rows}) == 3
    assert result["subject"]["model"]["standing"] == "pinned"
    assert str(folder.parent) not in json.dumps(result)
    assert {path.name for path in (folder / "stages/score").iterdir()} >= {"request.json", "result.json", "log.txt"}


def test_docker_gives_the_same_metrics_as_local(first, cli, engine):
    result = cli.json(*SMALL, "--steps=2", "--backend=docker")
    assert result["provenance"]["backend"] == "docker"
    assert (values_of(result), result["protocol_hash"]) == (values_of(first[2]), first[2]["protocol_hash"])


def test_lpips_falls_as_steps_rise(first, cli):
    more = cli.json(*SMALL, "--steps=5", "--backend=local", "--metrics=lpips")
    assert 0 < more["metrics"]["lpips"]["value"] < 0.7 * first[2]["metrics"]["lpips"]["value"]


def test_a_finished_folder_is_shown_again_or_refused_and_never_overwritten(first, cli):
    folder, _, result = first
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}
    assert cli.json(*SMALL, "--steps=2", "--backend=local", "--output", folder) == result
    assert "steps is 2 there and 3 now" in cli(*SMALL, "--steps=3", "--output", folder, expect=2).stderr
    cli(*SMALL, "--steps=2", "--backend=local", "--metrics=ssim", "--output", folder, expect=2)
    cli("score", folder, "--metrics=ssim", "--backend=local", "--output", folder, expect=2)
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_run_folder_can_be_scored_again(first, cli):
    again = cli.json("score", first[0], "--metrics=ssim", "--backend=local", "--device=cpu")
    assert again["metrics"]["ssim"] == first[2]["metrics"]["ssim"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    def call(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    uv, clone = find_uv_bin(), tmp_path / "clone"
    if source == "wheel":
        call(uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    else:
        call("git", "clone", "--quiet", ROOT, clone)
        package = f"runner @ git+{clone.as_uri()}"
    call(uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    call(uv, "pip", "install", "--quiet", "--python", tmp_path / "venv", package)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    assert (site / "runner/_data/tasks/worker.py").exists() and not (site / "tasks").exists()
    [notices] = site.glob("runner-*.dist-info/licenses")
    assert {path.name for path in notices.iterdir()} == {"LICENSE", "THIRD_PARTY_NOTICES.md"}
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    demo = ["run", "--task=demo", "--samples=2", "--steps=2", "--reference-steps=3", "--metrics=ssim", "--json"]
    result = json.loads(call(tmp_path / "venv/bin/runner", *demo, cwd=tmp_path, env=clean))
    assert 0 < result["metrics"]["ssim"]["value"] < 1

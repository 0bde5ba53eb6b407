"""Metrics in users' files, and adding metrics to a finished result."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import runner
from runner.contract.errors import InputError, IntegrityError
from runner.scoring.selection import parse_metrics
from tests.command import ROOT, rows_of, values_of

HEADER = '# /// script\n# [tool.runner]\n# direction = "lower"\n{}# ///\n'
BRIGHTNESS = HEADER.format("") + "def score(samples):\n    return [sample.image.mean() for sample in samples]\n"
MODEL = """
import numpy

def generate(samples):
    return [numpy.random.default_rng(sample.seed).random((32, 32, 3)) for sample in samples]
"""


def write_images(folder, seed, count=4):
    folder.mkdir()
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{index}.png")
    return pixels


def test_a_metric_file_keeps_the_case_and_spaces_of_its_path(home, tmp_path):
    (tmp_path / "My Metrics").mkdir()
    (tmp_path / "My Metrics/Edge-Count.py").touch()
    found = parse_metrics("FID kid, My Metrics/Edge-Count.py")
    assert found == {"fid": "fid", "kid": "kid", "edge_count": "My Metrics/Edge-Count.py"}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("mine.py", "def score(samples): ...", "higher or lower"),
        ("fid.py", BRIGHTNESS, "is taken"),
        ("seed.py", BRIGHTNESS, "has such a column"),
        ("mine.py", HEADER.format('# reads = "sound"\n'), "reads"),
        ("mine.py", HEADER.format('# assets.weights.path = "gone.pt"\n'), "gone.pt"),
        ("mine.py", HEADER.format("# reads = pair\n"), "at line 4"),
        ("mine.py", HEADER.format("") + "def score(:", "line 5"),
        ("mine.py", HEADER.format('# reads = "pair"\n'), "needs a reference"),
    ],
)
def test_a_wrong_metric_file_is_refused_before_any_stage(home, tmp_path, name, text, said):
    write_images(tmp_path / "ours", 0)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=said):
        runner.score("ours", metrics=name)


def test_two_metric_files_may_not_bring_modules_of_one_name(home, tmp_path):
    write_images(tmp_path / "ours", 0)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "shared.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / f"{name}.py").write_text(BRIGHTNESS + "import shared\n")
    with pytest.raises(InputError, match=r"their own shared\.py"):
        runner.score("ours", metrics="a/a.py,b/b.py")


@pytest.mark.slow
def test_a_metric_file_reads_its_module_and_asset_and_an_edit_is_measured_again(cli, tmp_path, backend):
    ours, theirs = write_images(tmp_path / "ours", 0), write_images(tmp_path / "theirs", 1)
    (tmp_path / "scale.txt").write_text("2")
    (tmp_path / "distance.py").write_text("def between(a, b):\n    return abs(a.astype(float) - b).mean()\n")
    (tmp_path / "gap.py").write_text(
        HEADER.format('# reads = "pair"\n# assets.scale.path = "scale.txt"\n') + "from distance import between\n"
        "def score(samples, context):\n"
        "    return [float(context.assets['scale'].read_text()) * between(s.image, s.reference) for s in samples]\n"
    )
    command = ["score", "ours", "theirs", "--metrics=gap.py", f"--backend={backend}"]
    first, expected = cli.json(*command), np.abs(ours.astype(float) - theirs).mean()
    assert values_of(first) == {"gap": pytest.approx(2 * expected)}
    assert first["warnings"] == [] and str(tmp_path) not in json.dumps(first["protocol"])
    (tmp_path / "distance.py").write_text("def between(a, b):\n    return -abs(a.astype(float) - b).mean()\n")
    second = cli.json(*command)
    assert values_of(second) == {"gap": pytest.approx(-2 * expected)}
    assert second["protocol_hash"] != first["protocol_hash"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            "[len(s.prompt) for s in samples]",
            "line 6: AttributeError: a sample has no prompt. It has `image`; with reads",
        ),
        ("[None for s in samples]", "no finite number for 0"),
    ],
)
def test_a_failing_metric_file_is_told_why(cli, tmp_path, body, said):
    write_images(tmp_path / "ours", 0)
    (tmp_path / "mine.py").write_text(f"{HEADER.format('')}def score(samples):\n    return {body}\n")
    assert said in cli("score", "ours", "--metrics=mine.py", "--backend=local", expect=2).stderr


@pytest.mark.slow
def test_a_run_with_added_metrics_equals_one_that_had_them_from_the_start(cli, tmp_path):
    write_images(tmp_path / "real", 1, count=6)
    shutil.copy(ROOT / "examples/sharpness.py", tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "brightness.py").write_text(BRIGHTNESS)
    (tmp_path / "prompts.csv").write_text("id,category,prompt\n0,a,fox\n1,a,cat\n2,b,dog\n3,b,owl\n")
    (tmp_path / "mine.toml").write_text(
        'like = "sd15"\nsummary = "Ours"\nprompts = "prompts.csv"\nmatch_reference = true\n'
        'metrics = { ssim = "ssim", brightness = "brightness.py" }\n'
    )
    run = ["run", "--task=mine.toml", "--model=model.py", "--reference=real", "--curve-at=2", "--backend=local"]
    cli(*run, "--output=grown")
    before = {
        name: (tmp_path / "grown" / name).read_bytes() for name in ("metrics.json", "samples.jsonl", "report.html")
    }
    (tmp_path / "gap.py").write_text(
        BRIGHTNESS.replace("# ///\nd", '# reads = "pair"\n# ///\nd').replace("image", "reference")
    )
    add = ["score", "grown", "real", "--add", "--metrics=sharpness.py,gap.py,ssim", "--backend=local"]
    grown = cli.json(*add)
    whole = cli.json(*run, "--metrics=ssim,brightness,sharpness.py,gap.py", "--output=whole")
    assert grown | {"provenance": None} == whole | {"provenance": None}
    assert rows_of(tmp_path / "grown") == rows_of(tmp_path / "whole")
    assert {name: (tmp_path / "grown/stages/add-1/before" / name).read_bytes() for name in before} == before
    assert "sharpness" in (tmp_path / "grown/report.html").read_text()
    cli("baseline", "whole")
    cli("baseline", "grown", "--check")
    assert cli.json("compare", "baseline.json", "grown", "--fail-if-worse=sharpness,ssim")["gate"] == "passed"
    assert cli.json(*add) == cli.json(*run, "--output=grown") == grown


@pytest.mark.slow
def test_adding_refuses_what_would_mix_two_protocols(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "ours", 0), write_images(tmp_path / "theirs", 1), write_images(tmp_path / "other", 2)
    (tmp_path / "brightness.py").write_text(BRIGHTNESS)
    (tmp_path / "gap.py").write_text(HEADER.format('# reads = "pair"\n'))
    common = {"output": "result", "backend": "local"}
    runner.score("ours", "theirs", metrics="ssim,brightness.py", **common)
    before = (tmp_path / "result/metrics.json").read_bytes()
    (tmp_path / "brightness.py").write_text(BRIGHTNESS + "# edited\n")
    for sets, options, said in [
        (["other", "theirs"], {"metrics": "gap.py"}, "does not hold the images"),
        (["ours", "other"], {"metrics": "gap.py"}, "is not the reference"),
        (["ours", "theirs"], {"metrics": "gap.py", "decode": "pillow"}, "--decode viewer"),
        (["ours"], {"metrics": "brightness.py"}, "has brightness already"),
    ]:
        with pytest.raises(IntegrityError, match=said):
            runner.score(*sets, add=True, **options, **common)
    assert (tmp_path / "result/metrics.json").read_bytes() == before

"""A user's Python file as the model; and the guards and resuming, which such a file can provoke."""

import json
import shutil
import signal

import pytest
from PIL import Image

from tests.command import ROOT, rows_of
from tests.pictures import picture_folder
from tests.test_backends import containers, eventually

pytestmark = pytest.mark.slow
MODEL = """
import os, pathlib, time
import numpy

def generate(samples):
    with open("output/calls.txt", "a") as calls:
        print(*(sample.id for sample in samples), file=calls)
    images = [numpy.random.default_rng(sample.seed).random((32, 32, 3)) for sample in samples]
    {change}
    return images
"""


@pytest.fixture
def run(tmp_path):
    """The arguments of a run of eight samples in batches of two, scored by SSIM."""
    picture_folder(tmp_path / "real", range(8))
    (tmp_path / "p.csv").write_text("id,prompt,style\n" + "".join(f"{n:03d},picture {n},s{n}\n" for n in range(8)))

    def arguments(change=None, backend="local", output="run"):
        if change is not None:
            (tmp_path / "model.py").write_text(MODEL.format(change=change))
        sets = ["--prompts=p.csv", "--reference=real", "--metrics=ssim", "--batch-size=2"]
        return ["run", "--task=sana", "--model=model.py", *sets, f"--backend={backend}", f"--output={output}"]

    return arguments


def calls(tmp_path):
    return (tmp_path / "run/stages/generate/calls.txt").read_text().splitlines()


def test_nan_in_the_third_batch_stops_there_and_a_resume_lists_it(cli, run, tmp_path):
    refusal = cli(*run('if samples[0].id == "004": images[1][0, 0] = numpy.nan'), expect=3).stderr
    assert "005 (non-finite pixels)" in refusal
    assert calls(tmp_path) == ["000 001", "002 003", "004 005"]
    assert "seed is 0 there and 1 now" in cli(*run(), "--seed=1", expect=2).stderr
    counts = cli.json(*run(), "--max-nonfinite=1")["counts"]
    assert (counts["requested"], counts["scored"], counts["dropped"][0]["id"]) == (8, 7, "005")
    assert calls(tmp_path)[3:] == ["006 007"]


def test_blank_images_stop_the_run_as_soon_as_it_is_certain(cli, run, tmp_path):
    assert "single colour" in cli(*run("images = [image * 0 for image in images]"), "--max-blank=0.3", expect=3).stderr
    assert len(calls(tmp_path)) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("images = images[:1]", "1 images for 2 samples"),
        ("images = [2 * image - 1 for image in images]", "floats from 0 to 1"),
        ("images = [None, None]", "returned object"),
        ("1 / 0", "model.py, line 9: ZeroDivisionError"),
        ("import nonesuch", "no module 'nonesuch'"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, run, change, cause):
    assert cause in cli(*run(change), expect=2).stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_container_and_resumes_to_the_same_result(cli, run, engine, tmp_path, stop):
    hang = 'if samples[0].id == "004" and not os.path.exists("output/go"): time.sleep(300)'
    process = cli.start(*run(hang, "docker"))
    eventually(lambda: len(list(tmp_path.glob("run/stages/generate/batches/*.json"))) == 2)
    assert "Another process" in cli(*run(backend="docker"), expect=2).stderr
    assert containers(engine, tmp_path)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, containers(engine, tmp_path)) == (130, [])
    assert "has not finished" in cli("score", "run", expect=2).stderr

    (tmp_path / "run/stages/generate/go").touch()
    (tmp_path / "run/stages/generate/images/001.png").write_bytes(b"torn")
    cli(*run(backend="docker"))
    assert calls(tmp_path)[3:] == ["000 001", "004 005", "006 007"]
    cli(*run("", "docker", "unbroken"))
    assert rows_of(tmp_path / "run") == rows_of(tmp_path / "unbroken")


def test_a_file_brings_its_neighbours_assets_and_requirements(cli, run, backend, tmp_path):
    (tmp_path / "shade.txt").write_text("77")
    (tmp_path / "secret.txt").write_text("not declared")
    (tmp_path / "neighbour.py").write_text("import six\nSIDE = 32")
    (tmp_path / "model.py").write_text(
        '# /// script\n# dependencies = ["six", "numpy"]\n# [tool.runner.assets.shade]\n# path = "shade.txt"\n# ///\n'
        "from PIL import Image\nfrom neighbour import SIDE\n"
        "def generate(samples, context):\n"
        "    assert not (context.folder / 'secret.txt').exists()\n"
        "    shade, steps = int(context.assets['shade'].read_text()), context.options['steps']\n"
        "    return [Image.new('RGB', (SIDE, SIDE), (shade, steps, int(s.metadata['style'][1]))) for s in samples]\n"
    )
    result = cli.json(*run(backend=backend), "--steps=9", "--max-blank=1")
    assert Image.open(tmp_path / "run/images/003.png").getpixel((0, 0)) == (77, 9, 3)
    assert list(result["subject"]) == ["model", "shade", "images"]


def test_a_file_can_name_an_image_of_its_own(cli, run, engine, tmp_path):
    [scorer] = [row for row in cli.json("images", "build", "scorer", "--backend=docker") if row["built"]]
    block = f'# /// script\n# [tool.runner]\n# image = "{scorer["identity"]}"\n# ///\n'
    (tmp_path / "model.py").write_text(block + MODEL.format(change=""))
    assert "--backend docker" in cli(*run(), expect=2).stderr
    assert "lpips" in cli.json(*run(backend="docker"))["provenance"]["stages"]["generate"]["versions"]


def test_exported_samples_can_be_generated_elsewhere_and_scored(cli, run, tmp_path):
    cli(*run(""))
    common = ["run", "--task=sana", "--prompts=p.csv"]
    cli(*common, "--export-samples=list.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "list.jsonl").read_text().splitlines()]
    assert [(s["id"], s["seed"], f"images/{s['image']}") for s in exported] == [
        (row["id"], row["seed"], row["image"]) for row in rows_of(tmp_path / "run")
    ]
    cli(*common, "--images=run/images", "--reference=real", "--metrics=ssim", "--backend=local", "--output=again")
    assert [row["ssim"] for row in rows_of(tmp_path / "again")] == [row["ssim"] for row in rows_of(tmp_path / "run")]


def test_the_example_runs(cli, run, tmp_path):
    shutil.copy(ROOT / "examples/my_model.py", tmp_path / "model.py")
    cli(*run(), "--samples=2", "--steps=2")
    assert len({(tmp_path / "run" / row["image"]).read_bytes() for row in rows_of(tmp_path / "run")}) == 2

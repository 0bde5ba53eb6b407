"""The image runtimes and tasks through containers, on stand-in checkouts and weights unless a test says otherwise."""

import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner import evaluators
from runner.contract.errors import IntegrityError
from runner.digests import digest_json
from runner.genode.files import read_contexts
from tests import inside
from tests.command import values_of
from tests.genode import image_study

pytestmark = pytest.mark.slow
COLLECT = ("collect", "collect.json", "--plan=plan.json")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    return image_study.make_checkouts(tmp_path_factory.mktemp("checkouts"))


@pytest.fixture(scope="module")
def models(checkouts, python_of):
    script = Path(__file__).with_name("image_models.py")
    recipe = b"".join(path.read_bytes() for path in [script, *sorted(image_study.UPSTREAM.rglob("*.py"))])
    command = [python_of("scorer"), "-B", script, checkouts]
    return inside.made_once(
        "image-models",
        recipe,
        lambda folder: subprocess.run([*command, folder], env=inside.variables("scorer"), check=True),
    )


def measured(cli, config, *options):
    """The anchor and the folder of a report, which exits with 3 unless that anchor replays within 1e-12."""
    report = cli.json("measure", config, "--clock=late_p_3", "--backend=docker", *options)
    anchor, candidate = read(Path(report["output"], "measurements.json"))
    assert all(candidate["metrics"][name] != value for name, value in anchor["metrics"].items())
    return anchor, Path(report["output"])


@pytest.mark.parametrize("make", [image_study.native_study, image_study.bezier_study])
def test_kid_collects_then_measures(cli, engine, checkouts, models, make):
    make(cli.folder, checkouts, models).write()
    cli(*COLLECT, "--backend=docker")
    anchor, folder = measured(cli, "collected/measure.json")
    assert anchor["metrics"] == read(cli.folder / "collected/collection.json")["rows"][-1]["metrics"]
    images = np.load(folder / "anchor-0/images.npy")
    assert images.shape == (3, 3, 32, 32)
    assert np.array_equal(images, np.load(cli.folder / "collected/1-uniform/images.npy"))
    assert image_study.git(checkouts / "rfpp", "status", "--porcelain", "--ignored") == ""


def test_imagenet_lpips_collects_and_the_callback_measures(cli, engine, checkouts, models, monkeypatch):
    image_study.native_study(cli.folder, checkouts, models, "imagenet64", "lpips").write()
    cli(*COLLECT, "--again", "--backend=docker")
    contexts = read_contexts(cli.folder / "collected/contexts.npz")
    assert contexts["context-0"].shape == (768,) and not np.array_equal(*contexts.values())
    monkeypatch.setenv("RUNNER_BACKEND", "docker")
    with evaluators.build_evaluator(read(cli.folder / "collected/measure.json")["config"]) as evaluate:
        anchor, candidate = evaluate(lambda *_, **__: np.arange(1, 65) / 2080)
    assert 0 < anchor["metrics"]["lpips"] != candidate["metrics"]["lpips"] > 0


def test_another_lpips_version_is_refused(tmp_path, checkouts, models, python_of):
    study = image_study.native_study(tmp_path, checkouts, models, "cifar10", "lpips")
    for objective in (study.runtime["objective"], study.templates["0-uniform"]["image_objective"]):
        objective["lpips"]["version"] = "0.1.3"
    with (
        evaluators.build_collector(study.write() | {"python": str(python_of("scorer"))}) as collect,
        pytest.raises(IntegrityError, match=r"objective\.lpips\.version is '0\.1\.3'"),
    ):
        collect(study.requests[0])


@pytest.mark.parametrize(("task", "solver"), [("sana", "euler"), ("sd15", "ipndm")])
def test_genodes_text_rows_are_refused_and_the_offered_command_renews_them(
    cli, engine, tiny_generators, scorer_assets, task, solver
):
    reward = inside.stand_ins("scorer") / "assets/image-reward"
    study = image_study.text_study(cli.folder, task, tiny_generators / task, reward, solver)
    study.requests = study.requests[-1:]
    study.write()
    assets = [option for option in scorer_assets if "image-reward" not in option]
    refusal = cli(*COLLECT, "--backend=docker", *assets, expect=3).stderr
    assert "Request 1-uniform: backbone_binding is GenODE's" in refusal
    assert "GenODE's stored text bindings and contexts cannot replay" in refusal

    again = cli.json(*shlex.split(refusal.splitlines()[-1])[1:])
    anchor, folder = measured(cli, again["report_config"], *assets)
    context = read_contexts(Path(again["output"], "contexts.npz"))["context-1"]
    assert anchor["context_embedding_sha256"] == digest_json(context.tolist()) and len(context) == 32
    binding = anchor["backbone_binding"]
    assert binding["solver"] == solver and binding["runtime"]["source_revision"].startswith("diffusers")
    assert read(Path(again["output"], "runtime.json"))["scorer"]["versions"]["t2v_metrics"] == "1.2"
    assert read(folder / "anchor-0/score-request.result.json") == anchor["metrics"]
    with Image.open(read(folder / "anchor-0/score-request.json")["image"]) as image:
        assert (image.format, image.mode, image.width) == ("PNG", "RGB", binding["runtime"]["resolution"])


@pytest.fixture
def real(cli):
    np.save(cli.folder / "real.npy", np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8))
    return cli.folder / "real.npy"


def test_bezier_runs_against_the_datasets_archive(cli, engine, checkouts, models, scorer_assets, real):
    sources = [f"--asset={name}={checkouts / name}" for name in ("rectified-flow", "bezierflow")]
    files = ["--model", models / "reflow_1.pth", "--transform", models / "best.pt", f"--asset=cifar10-archive={real}"]
    result = cli.json("run", "--task=bezier", "--samples=20", "--backend=docker", *files, *sources, *scorer_assets)
    assert list(result["metrics"]) == ["fid", "kid", "is"] and result["counts"]["reference"] == 4
    assert result["protocol"]["sampler"]["steps"] == 4 and "transform" in result["subject"]


@pytest.mark.parametrize("task", image_study.NATIVE)
def test_a_native_checkpoint_runs_under_a_clock(cli, checkouts, models, scorer_assets, real, task):
    files = ["--model", models / image_study.NATIVE[task][1], f"--asset=rfpp={checkouts / 'rfpp'}", "--reference", real]
    options = ["--samples=3", "--steps=3", "--clock=late_p_2", "--metrics=kid", "--output=run", "--backend=local"]
    sampler = cli.json("run", f"--task={task}", *files, *options, *scorer_assets)["protocol"]["sampler"]
    assert sampler["generator"] == "rfpp" and sampler["clock"][1] > 0.5
    assert Image.open(cli.folder / "run/images/00002.png").width == (32 if task == "cifar10" else 64)


def test_kid_of_the_real_ddpm_falls_as_steps_rise(cli, shared_files):
    with np.load(shared_files / "cifar10/cifar10_train_first2000.npz") as archive:
        np.save(cli.folder / "real.npy", next(array for array in archive.values() if array.ndim == 4)[:32])
    command = ["run", "--task=cifar10", "--samples=12", "--reference=real.npy", "--metrics=kid_dinov2_small"]
    few, more = (values_of(cli.json(*command, f"--steps={steps}"))["kid_dinov2_small"] for steps in (2, 8))
    assert few > 1.5 * more

"""What is refused before anything is downloaded or started, and the commands that only report."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import runner
from runner.catalog import builtin_catalog, load_task, task_names
from runner.hardware import choose_device
from runner.session import Session
from tests.command import ROOT
from tests.pictures import picture_folder


@pytest.fixture
def nothing_starts(home, tmp_path, monkeypatch):
    monkeypatch.setattr(Session, "provide", lambda *_: pytest.fail("it went on to fetch and build"))
    picture_folder(tmp_path / "a", range(3))
    picture_folder(tmp_path / "b", range(2))
    picture_folder(tmp_path / "one", range(1))
    (tmp_path / "empty").mkdir()
    (tmp_path / "p.csv").write_text("id,prompt\nx,a cat\ny,\n")
    (tmp_path / "bad.py").write_text("def generate(:")
    (tmp_path / "broken.toml").write_text("summary = ")
    (tmp_path / "wrong.toml").write_text('like = "demo"\nsamples = "many"\nsummry = ""')
    (tmp_path / "stray.toml").write_text('like = "demo"\n[metrics]\nx = "fdi"')
    np.savez(tmp_path / "moments.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048), np.float16))
    np.savez(tmp_path / "narrow.npz", mu=np.zeros(64), sigma=np.eye(64))


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("dmeo", {}, "Did you mean demo"),
        ("broken.toml", {}, "not valid TOML"),
        ("wrong.toml", {}, "samples: .*'many'.*summry"),
        ("stray.toml", {}, "no metric 'fdi'"),
        ("demo", {"steps": 0}, "--steps cannot be 0"),
        ("demo", {"steps": "few"}, "--steps"),
        ("demo", {"step": 3}, "no option --step"),
        ("demo", {"samples": 1}, "kid needs at least 2"),
        ("demo", {"prompts": "p.csv"}, "takes no prompts"),
        ("demo", {"seeds_per_prompt": 2}, "its own noise"),
        ("sana", {"solver": "heun"}, "--clock too"),
        ("sana", {"clock": "uniform", "scheduler": "euler"}, "takes the place of --scheduler"),
        ("demo", {"device": "gpu"}, "--device"),
        ("demo", {"memory": "lots"}, "--memory"),
        ("demo", {"torch_backend": "x; y"}, "--torch-backend"),
        ("demo", {"python": "nowhere"}, "not a program"),
        ("demo", {"asset": {"vgg16": "absent"}}, "not at absent"),
        ("demo", {"output": "a"}, "not empty"),
        ("demo", {"output": "p.csv/run"}, "is a file"),
        ("sana", {"size": 500}, "multiple of 32"),
        ("sana", {"guidance": float("nan")}, "--guidance"),
        ("sana", {"scheduler": "ddim"}, "--scheduler"),
        ("sana", {"samples": 241}, "240 prompts"),
        ("sana", {"prompts": "mjhq"}, "mjhq-30k"),
        ("sana", {"prompts": "p.csv"}, "empty prompt.*: y"),
        ("sana", {"model": "a/absent"}, "no such file"),
        ("sana", {"model": "models/absent.safetensors"}, "no such file"),
        ("sana", {"model": "empty"}, "no model_index.json"),
        ("sana", {"model": "bad.py"}, "line 1"),
        ("sana", {"lora": "./absent"}, "--lora"),
        ("sana", {"metrics": "fid"}, "needs a reference"),
        ("sana", {"reference": "empty"}, "holds no images"),
        ("sana", {"reference": "a", "metrics": "ssim"}, "no reference image for animals-01"),
        ("coco", {}, "no default model"),
    ],
)
def test_run(nothing_starts, task, options, cause):
    with pytest.raises(runner.RunnerError, match=cause) as caught:
        runner.run(task, backend="local", **options)
    assert caught.value.exit_code == 2


@pytest.mark.parametrize(
    ("sets", "options", "cause"),
    [
        (["empty", "a"], {}, "empty holds no images"),
        (["a", "one"], {}, "at least 2 images, and one has 1"),
        (["a"], {"metrics": ["fid"]}, "needs a reference"),
        (["a"], {"metrics": "is"}, "at least 20"),
        (["a"], {"metrics": "clip"}, "no prompt: 000"),
        (["a", "b"], {"metrics": "fid,lpisp"}, "Did you mean lpips"),
        (["a", "b"], {"metrics": "ssim"}, "no reference image for 002"),
        (["b", "a"], {"metrics": "lpips"}, "no generated image for 002"),
        (["a", "moments.npz"], {"metrics": "kid"}, "kid needs per-image features"),
        (["a", "moments.npz"], {"metrics": "fd_dinov2"}, "needs images"),
        (["a", "narrow.npz"], {}, "64 features"),
        (["a"], {"save_stats": "moments.npz"}, "exists"),
        (["a", "b"], {"curve_at": "1k"}, "--curve-at"),
        (["a", "b"], {"stretch": "9:1"}, "--stretch"),
        (["a", "b"], {"bands": "0,1"}, "--bands"),
        (["a", "b"], {"max_dropped": 5}, "from 0 to 1"),
        (["a", "b"], {"fid_protocol": "tf"}, "--fid-protocol"),
    ],
)
def test_score(nothing_starts, sets, options, cause):
    with pytest.raises(runner.RunnerError, match=cause) as caught:
        runner.score(*sets, backend="local", **options)
    assert caught.value.exit_code == 2


def test_the_shell_gets_the_exit_code_and_the_remedy(cli, home, tmp_path):
    assert "--steps" in cli("run", "--task=demo", "--stpes=3", expect=2).stderr
    assert "--task" in cli("run", expect=2).stderr
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    assert "--backend local" in cli("run", "--task=demo", "--backend=docker", expect=4, **no_engine).stderr
    preview = cli("run", "--task=demo", "--dry-run", "--json", **no_engine)
    assert preview.stderr.count("--backend local") == 1
    assert json.loads(preview.stdout)["builds"] == ["generator", "scorer"]
    assert not (tmp_path / "runs").exists()


def test_help_shows_a_tasks_own_flags_and_loads_nothing_heavy(cli):
    assert "--reference-steps" in cli("run", "--task", "demo", "--help").stdout
    assert "--lora" in cli("run", "--help", "--task=sana").stdout
    program = "import sys, runner.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "typer" in loaded
    assert not {"pydantic", "numpy", "docker", "rich", "huggingface_hub"} & set(loaded)


def test_the_manifests_name_only_what_exists(cli, home):
    catalog = builtin_catalog()
    modules = [entry.entry for entry in (*catalog.metrics.values(), *catalog.extractors.values())]
    modules += [load_task(name).generate.generator for name in task_names()]
    assert all((ROOT / f"{module.replace('.', '/')}.py").exists() for module in modules)
    assert {name for entry in catalog.extractors.values() for name in entry.assets.values()} <= catalog.assets.keys()
    assert {name for metric in catalog.metrics.values() for name in metric.extractors} == catalog.extractors.keys()
    assert [row["task"] for row in cli.json("tasks")] == task_names()
    assert [row["metric"] for row in cli.json("metrics")] == list(catalog.metrics)
    assert {row["state"] for row in cli.json("assets")} == {"not fetched"}
    assert {row["built"] for row in cli.json("images", RUNNER_BACKEND="local")} == {False}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Puts a stand-in for nvidia-smi on the path."""

    def install(*lines):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        (tmp_path / "bin/nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_the_gpu_is_used_when_there_is_one_and_follows_the_schedulers_choice(gpu, monkeypatch):
    gpu("A, GPU-aa, 24564, 580.1", "B, GPU-bb, 81559, 580.1")
    assert [choose_device(name, apple_gpu_reachable=False).uuid for name in ("auto", "cuda:1", "cpu")] == [
        "GPU-aa",
        "GPU-bb",
        None,
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert choose_device("cuda", apple_gpu_reachable=False).name == "B"
    with pytest.raises(runner.RunnerError, match="shows 1 NVIDIA"):
        choose_device("cuda:1", apple_gpu_reachable=False)


def test_an_old_driver_or_a_small_gpu_is_refused_before_any_download(cli, home, hub, gpu):
    gpu("Old, GPU-aa, 24564, 550.54")
    assert "--torch-backend" in cli("run", "--task=demo", "--backend=local", expect=4).stderr
    assert "CUDA 13" in cli("doctor", "--backend=local", expect=4).stdout
    gpu("Card, GPU-aa, 24564, 580.1")
    assert (
        "vqa instead of vqa_xxl" in cli("run", "--task=sana", "--metrics=vqa_xxl", "--backend=local", expect=4).stderr
    )
    hub.publish("lab/net", {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": bytes(5000)})
    for source in builtin_catalog().assets.values():
        hub.publish(source.hub, {"config.json": b"{}", "med_config.json": b"{}", "spiece.model": b""})
    preview = cli.json("run", "--task=sana", "--model=lab/net", "--dry-run", "--backend=local")
    assert preview["downloads"][0] == {"name": "model", "source": "lab/net", "licence": "not stated", "bytes": 5002}
    assert preview["gpu_bytes"]["score"] < 24e9
    gpu("Small, GPU-aa, 6000, 580.1")
    assert "sd15" in cli("run", "--task=sana", "--metrics=clip", "--backend=local", expect=4).stderr
    assert hub.downloads == []


@pytest.mark.slow
def test_a_gpu_that_the_stage_cannot_use_is_never_replaced_by_the_cpu(cli, gpu, backend, python_of):
    cli("images", "build", "scorer", f"--backend={backend}")
    gpu("Card, GPU-aa, 24564, 580.1")
    [finding] = [f for f in cli.json("doctor", f"--backend={backend}", expect=4) if f["check"] == "gpu"]
    assert "NVIDIA Container Toolkit" in finding["remedy"]


def test_doctor_gives_a_remedy_for_all_that_is_not_in_order(cli, home, tmp_path):
    findings = cli.json("doctor", "--device=cpu", DOCKER_HOST=f"unix://{tmp_path}/none.sock")
    assert {finding["check"] for finding in findings} == {"engine", "gpu", "disk", "environments", "assets"}
    assert all(finding["remedy"] for finding in findings if finding["level"] != "ok")
    cli("doctor", "--backend=docker", expect=4, DOCKER_HOST=f"unix://{tmp_path}/none.sock")


def test_clean_fids_statistics_are_not_scored_under_another_resize(home, tmp_path):
    picture_folder(tmp_path / "ours", range(3))
    np.savez(tmp_path / "cifar10_clean_train_32.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048), np.float16))
    with pytest.raises(runner.RunnerError, match="Pass --fid-protocol clean"):
        runner.score("ours", "cifar10_clean_train_32.npz", offline=True)
    with pytest.raises(runner.RunnerError, match="Offline"):
        runner.score("ours", "cifar10_clean_train_32.npz", offline=True, fid_protocol="clean")

import json

import pytest

import runner
from runner.contract.errors import InputError
from runner.running.sweeps import variants

# Noise that fades with the steps. It leaves a line for each batch that it makes.
MODEL = """
import numpy

def generate(samples, context):
    steps = context.options["steps"]
    with open("output/calls.txt", "a") as calls:
        print(steps, file=calls)
    draws = [numpy.random.default_rng(sample.seed).random((2, 32, 32, 3)) for sample in samples]
    return [image + (noise - image) / steps for image, noise in draws]
"""


def test_lists_make_every_combination_with_labels_that_name_folders():
    planned = variants("sana", {"steps": "4, 8", "clock": ["uniform", "late_p_2"], "negative_prompt": "a,b"})
    assert list(planned) == [f"steps-{n}_clock-{clock}" for n in (4, 8) for clock in ("uniform", "late_p_2")]
    assert planned["steps-8_clock-uniform"] == {"steps": "8", "clock": "uniform", "negative_prompt": "a,b"}
    assert list(variants("sana", {"model": ["a/net.py", "b/net.py"]})) == ["model-net.py_1", "model-net.py_2"]
    assert variants("sana", {"model": "a,b.py", "steps": 4}) == {"": {"model": "a,b.py", "steps": 4}}


@pytest.mark.parametrize(
    "options",
    [{"steps": "4,4"}, {"steps": "4,"}, {"steps": [4, 0]}, {"steps": 4}, {"steps": [4, 8], "reference_steps": [9, 20]}],
)
def test_a_wrong_list_is_refused_before_the_first_run(home, tmp_path, options):
    with pytest.raises(InputError):
        runner.sweep("demo", output="out", **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_content_is_refused(home, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    with pytest.raises(InputError, match="other than this sweep"):
        runner.sweep("demo", output="out", steps=[4, 8])


@pytest.mark.slow
def test_a_sweep_shares_its_reference_resumes_and_ends_with_the_comparison(cli, tmp_path):
    # The path makes it a model that no earlier test has left in the store.
    (tmp_path / "model.py").write_text(f"{MODEL}# {tmp_path}\n")
    command = ["run", "--task=demo", "--model=model.py", "--steps=8,2", "--samples=6", "--metrics=ssim"]
    command += ["--keep-images=1", "--backend=local", "--output=out"]
    assert "Quality against cost" in cli(*command).stdout
    calls = [(tmp_path / f"out/steps-{n}/stages/generate/calls.txt").read_text().split() for n in (8, 2)]
    assert calls == [["8", "20"], ["2"]]
    result = cli.json(*command)
    assert result == json.loads((tmp_path / "out/comparison.json").read_text())
    assert result["contrasts"][0]["metrics"]["ssim"]["verdict"] == "worse"
    assert (tmp_path / "out/steps-2/report.html").read_text().count("data:image/png") == 6
    assert len(list(tmp_path.glob("out/steps-2/images/*"))) == 1


@pytest.mark.slow
def test_the_real_model_is_worse_at_4_steps_than_at_12_and_no_different_under_another_seed(cli):
    common = ["run", "--task=demo", "--samples=4", "--metrics=ssim", "--backend=local"]
    swept = cli.json(*common, "--steps=12,4", "--output=out")
    assert swept["contrasts"][0]["metrics"]["ssim"]["verdict"] == "worse"
    cli(*common, "--steps=4", "--seed=1", "--output=other")
    [contrast] = cli.json("compare", "out/steps-4", "other", "--vary=seed", "--fail-if-worse=ssim")["contrasts"]
    assert (contrast["paired"], contrast["metrics"]["ssim"]["verdict"]) == (False, "no clear difference")

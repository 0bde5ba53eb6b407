"""examples/gate.yml: linted, and its shell steps run against finished runs."""

import os
import subprocess
import sys

import pytest
import yaml

import runner
from tests.command import ROOT
from tests.comparison.runs import make_run, normal

WORKFLOW = ROOT / "examples/gate.yml"
# `run` copies the folder that stands in for the model, and `gc` is left out. The other commands are the real ones.
RUNNER = f"""#!/usr/bin/env bash
case $1 in
    run) cp -r "${{@: -3:1}}" "${{@: -1}}" ;;
    gc) ;;
    *) exec {sys.executable} -m runner "$@" ;;
esac
"""


def test_it_passes_actionlint(program):
    done = subprocess.run([program("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_its_options_are_a_valid_run(cli):
    options = yaml.safe_load(WORKFLOW.read_text())["env"]["OPTIONS"].split()
    preview = cli.json("run", *options, "--dry-run", "--offline", "--backend=local", "--device=cpu")
    assert preview["images"] == 240


@pytest.mark.parametrize(("device", "change", "failed"), [("cpu", 0, []), ("H100", -1, ["Gate"])])
def test_its_steps_gate_and_measure_the_base_only_when_the_baseline_is_stale(tmp_path, device, change, failed):
    workflow, scores = yaml.safe_load(WORKFLOW.read_text()), normal(0)
    for side, shift in (("base", 0), ("change", change)):
        make_run(tmp_path / side / workflow["env"]["MODEL"], device=device, clip=scores + shift, image_reward=scores)
    runner.save_baseline(make_run(tmp_path / "old", clip=scores, image_reward=scores), tmp_path / "base/baseline.json")
    (tmp_path / "temp").mkdir()
    (tmp_path / "runner").write_text(RUNNER)
    (tmp_path / "runner").chmod(0o755)
    places = {"GITHUB_WORKSPACE": "", "RUNNER_TEMP": "temp", "GITHUB_ENV": "env", "GITHUB_STEP_SUMMARY": "summary"}
    variables = os.environ | workflow["env"] | {name: str(tmp_path / place) for name, place in places.items()}
    variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    failures = []
    for step in (step for step in workflow["jobs"]["gate"]["steps"] if "run" in step):
        folder = tmp_path / step.get("working-directory", "")
        if subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=variables).returncode:
            failures.append(step["name"])
        variables |= dict(line.split("=", 1) for line in (tmp_path / "env").read_text().splitlines())
    assert failures == failed
    assert (tmp_path / "temp/base").exists() == (device != "cpu")
    assert (tmp_path / "summary").read_text().startswith("## Gate failed" if failed else "## Gate passed")
    assert (tmp_path / "temp/result/report.html").exists()

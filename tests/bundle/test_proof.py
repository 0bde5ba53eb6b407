"""The whole promise at full size: RUNNER_PROOFS=1 pytest -s tests/bundle/test_proof.py. It needs 35 GB of disk."""

import json
import os
import shutil
import sys
from contextlib import ExitStack

import pytest

from tests.bundle.measuring import measured, show_bounds
from tests.bundle.site import PYTHON, Site
from tests.command import rows_of, values_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("RUNNER_PROOFS"), reason="set RUNNER_PROOFS=1")]


@pytest.mark.parametrize(("made_for", "sites"), [("docker", ["docker", "apptainer"]), ("local", ["local"])])
def test_a_site_with_no_network_gets_the_connected_numbers(
    made_for, sites, cli, engine, apptainer, tiny_generators, scorer_assets, tmp_path, request
):
    own = {
        "demo": {"samples": 4, "steps": 2, "reference-steps": 4},
        "sana": {"samples": 3, "steps": 2, "model": tiny_generators / "sana", "metrics": "image_reward,vqa"},
    }
    stand_ins = [option for option in scorer_assets if "vgg" not in option and "dinov2" not in option]
    shared = [f"--backend={made_for}", *stand_ins]
    connected = {
        task: cli.json("run", f"--task={task}", f"--output={task}", *shared, *(f"--{n}={v}" for n, v in given.items()))
        for task, given in own.items()
    }
    assert all(len({row[name] for row in rows_of(tmp_path / "sana")}) == 3 for name in ("image_reward", "vqa"))

    file, runner = tmp_path / "lab.bundle", [sys.executable, "-m", "runner", "bundle"]
    request.addfinalizer(lambda: file.unlink(missing_ok=True))
    options = [f"--for={task}:{name}={value}" for task, given in own.items() for name, value in given.items()]
    here = {"cwd": tmp_path, "env": os.environ | cli.variables}
    show_bounds(tmp_path)
    create = [*runner, "create", file, "--task=demo", "--task=sana", *shared, *options, "--json"]
    made, peak = measured(f"create for {made_for}", create, file, **here)
    digest = json.loads(made)["sha256"]
    assert max(peak, measured("verify", [*runner, "verify", file, f"--sha256={digest}"], file, **here)[1]) < 500e6

    for backend in sites:
        site = Site(tmp_path / backend, ordinary_user=backend == "apptainer")
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, site.folder)
            assert site("tail", "-n+2", "/proc/net/route").stdout == ""
            assert "No module named runner" in site(PYTHON, "-m", "runner", expect=1).stderr
            if backend == "docker":
                assert stack.enter_context(site.engine()).images.list(all=True) == []
            bootstrap = site.command(PYTHON, file, f"--sha256={digest}", f"--backend={backend}", "--json")
            said, peak = measured(f"bootstrap for {backend}", bootstrap, file, cwd=site.folder, env=site.variables)
            for task, command in zip(own, json.loads(said)["commands"], strict=True):
                result = site.json(*command, f"--output={task}")
                print(backend, task, values_of(result))
                assert result["provenance"]["backend"] == backend
                for part in ("metrics", "protocol_hash", "subject"):
                    assert result[part] == connected[task][part]
                assert rows_of(site.folder / task) == rows_of(tmp_path / task)
            assert peak < 500e6

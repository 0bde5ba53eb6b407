"""Downloads that break off, and engines that do not see what the host sees."""

import hashlib
import json
import shlex
import subprocess
import sys
from contextlib import closing
from unittest.mock import patch

import pytest

from runner.backends.base import Launch
from runner.options import Setup, take
from runner.session import Session
from runner.store import Store
from tests.command import ROOT
from tests.pictures import picture_folder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["hub", "url"])
def test_a_download_that_is_cut_off_is_never_kept_or_locked(cli, hub, home, tmp_path, kind):
    weights = bytes(range(256)) * 1000
    hub.publish("lab/net", {"model.safetensors": weights})
    origin = "lab/net" if kind == "hub" else f"{hub.url}/lab/net/resolve/main/model.safetensors"
    hub.cuts_off = True
    assert "could not be fetched" in cli("assets", "fetch", origin, expect=4).stderr
    assert not list(home.glob("assets/*/*")) and not (tmp_path / "runner.lock").exists()
    hub.cuts_off = False
    cli("assets", "fetch", origin)
    [pin] = json.loads((tmp_path / "runner.lock").read_text())["assets"].values()
    assert pin["files"]["model.safetensors"]["sha256"] == hashlib.sha256(weights).hexdigest()


@pytest.mark.parametrize("inside", ["", "/images"])
def test_a_job_whose_files_the_engine_cannot_see_names_that_cause(engine, root, tmp_path, inside):
    """As in a CI container: the job has a mount of its own, where the engine finds an empty folder or none."""
    picture_folder(tmp_path / "source", range(3))
    (tmp_path / "private").mkdir()
    images = f"private{inside}"
    score = [sys.executable, "-m", "runner", "score", images, images, "--metrics=ssim", "--backend=docker"]
    script = (
        f"mount -t tmpfs none private && mkdir -p {images} && cp source/* {images} && {shlex.join(score)} --no-cache"
    )
    command = ["env", f"PYTHONPATH={ROOT}", "unshare", "--mount", "sh", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 4 and "cannot see" in done.stderr and "CI container" in done.stderr, done.stderr


def test_a_rootless_engines_root_is_the_caller_and_selinux_labels_are_left_alone(engine, tmp_path):
    """Only the request is checked: the engine here is neither rootless nor under SELinux."""
    with closing(Store()) as store, patch("os.getuid", return_value=1234):
        session = Session(store, take(Setup, {"backend": "docker", "device": "cpu"}))
        launch = Launch(session.environment("geo"), {}, tmp_path, session.hardware)
        with patch.object(session.backend.client, "info", return_value={"SecurityOptions": ["name=rootless"]}):
            options = session.backend.container_options(launch, "")
    assert options["user"] == "0:0" and "label=disable" in options["security_opt"]

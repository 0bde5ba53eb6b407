"""A machine with no network, no runner, no store and no Hub cache, and optionally an engine with no images."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import docker
import pytest

from runner.bundle.target import this_python
from tests.ordinary_user import as_ordinary_user

# Debian's has neither pip nor venv. Only Linux has the namespaces that take the network away.
SYSTEM_PYTHON = Path(f"/usr/bin/python{this_python()}")
PYTHON = SYSTEM_PYTHON if SYSTEM_PYTHON.exists() else Path(sys.executable).resolve()
NO_NETWORK = ["unshare", "--net"] if os.getuid() == 0 else ["unshare", "--net", "--map-current-user"]


class Site:
    def __init__(self, folder, *, ordinary_user=False):
        self.folder, self.store, self._ordinary_user = folder, folder / "store", ordinary_user
        (folder / "home").mkdir(parents=True)
        programs = ["/usr/bin", "/bin", *(str(Path(found).parent) for found in [shutil.which("apptainer")] if found)]
        self.variables = {
            "PATH": os.pathsep.join(programs),
            "HOME": str(folder / "home"),
            "RUNNER_HOME": str(self.store),
            "DOCKER_HOST": f"unix://{folder}/no-engine",
        }

    def command(self, *words):
        words = list(map(str, words))
        return [*NO_NETWORK, *(as_ordinary_user(words) if self._ordinary_user else words)]

    def __call__(self, *words, expect=0):
        done = subprocess.run(self.command(*words), cwd=self.folder, env=self.variables, capture_output=True, text=True)
        assert done.returncode == expect and "Traceback" not in done.stderr, f"{done.stdout}\n{done.stderr}"
        return done

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout)

    @contextmanager
    def engine(self):
        if os.getuid() or not shutil.which("dockerd"):
            pytest.skip("a second engine needs root and dockerd")
        place = Path(tempfile.mkdtemp(prefix="site.", dir="/tmp"))  # Short, because socket paths are limited.
        self.variables["DOCKER_HOST"] = address = f"unix://{place}/sock"
        options = [f"--host={address}", f"--data-root={place}/data", f"--exec-root={place}/exec"]
        options += [f"--pidfile={place}/pid", "--bridge=none", "--iptables=false", "--ip-forward=false"]
        with (place / "log").open("w") as log:
            command = ["unshare", "--net", "--mount", "--propagation=slave", "dockerd", *options, "--ip-masq=false"]
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield _once_it_answers(address, process, place / "log")
        finally:
            process.terminate()
            process.wait()
            shutil.rmtree(place, ignore_errors=True)


def _once_it_answers(address, process, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            return docker.DockerClient(address)
        except docker.errors.DockerException:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

import os
import shutil
import signal
from contextlib import closing

import docker
import pytest

from runner.store import Store
from tests import inside
from tests.fixtures import cli, shared_files  # noqa: F401
from tests.hub import serving


@pytest.fixture(scope="session")
def engine():
    try:
        return docker.from_env()
    except docker.errors.DockerException:
        if os.environ.get("CI"):
            raise
        pytest.skip("no container engine answers")


@pytest.fixture(scope="session")
def apptainer(engine):
    """With an engine, from which its images are converted."""
    if not shutil.which("apptainer"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Apptainer is not on the PATH")


@pytest.fixture(params=["local", "docker"])
def backend(request):
    if request.param == "docker":
        request.getfixturevalue("engine")
    return request.param


@pytest.fixture(scope="session")
def python_of():
    return inside.python_of


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty store, an empty Hub cache, and a working folder of its own."""
    monkeypatch.setenv("RUNNER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def store(home):
    with closing(Store()) as opened:
        yield opened


@pytest.fixture(scope="session")
def tiny_generators():
    return inside.stand_ins("generator")


@pytest.fixture(scope="session")
def scorer_assets():
    """Options that replace every scorer's weights which cannot be counted on by a stand-in."""
    folder = inside.stand_ins("scorer")
    return [f"--asset={path.stem}={path}" for path in sorted((folder / "assets").iterdir())]


@pytest.fixture
def hub(cli):  # noqa: F811
    with serving() as served:
        cli.variables["HF_ENDPOINT"] = served.url
        yield served


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A shell starts background jobs with Ctrl-C ignored, and children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Under `-n`: a file's tests stay together, since they share costly fixtures, and each process takes one core."""
    if config.getoption("dist", "no") == "load":
        config.option.dist, config.option.loadscopereorder = "loadfile", False
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """The longest file starts first."""
    items.sort(key=lambda item: item.path.name != "test_environments.py")

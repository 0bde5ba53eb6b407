import os

import pytest

from tests.faults.kills import run_unbroken
from tests.faults.scenario import Scenario, write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def timed_run(inputs, tmp_path_factory):
    return run_unbroken(Scenario(inputs, tmp_path_factory.mktemp("unbroken"), "local"))


@pytest.fixture(scope="session")
def unbroken(timed_run):
    outcome = timed_run[0]
    assert len(set(outcome["images"].values())) == 40 and len({row["ssim"] for row in outcome["rows"]}) == 48
    return outcome


@pytest.fixture
def scenario(inputs, tmp_path):
    return lambda backend, *options: Scenario(inputs, tmp_path, backend, *options)


@pytest.fixture(scope="session")
def root():
    if os.getuid():
        pytest.skip("starting a service or mounting a file system takes root")

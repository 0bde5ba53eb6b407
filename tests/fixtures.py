"""Fixtures for the host's tests and for those inside the environments."""

import pytest
from hypothesis import settings

from tests.command import SHARED_FILES, Command

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def shared_files():
    if not SHARED_FILES.is_dir():
        pytest.skip("the public sample files are not beside this checkout")
    return SHARED_FILES

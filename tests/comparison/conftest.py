import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    """The path of a program that CI installs, and that a developer may lack."""

    def find(name):
        if (path := shutil.which(name)) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find

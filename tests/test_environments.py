import pytest

from tests.inside import pytest_inside

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["generator", "geo", "scorer"])
def test_the_suite_inside_the_environment_passes(name):
    assert pytest_inside(name, "-q").returncode == 0

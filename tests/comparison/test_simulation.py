import pytest

from tests.comparison import simulation

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trials():
    return simulation.simulate(simulation.EQUAL | simulation.UNLIKE, 600)


@pytest.mark.parametrize("name", simulation.EQUAL)
def test_intervals_cover_without_being_wide_and_the_gate_is_quiet(trials, name):
    rates = simulation.rates(trials[name])
    assert rates["coverage"] >= 0.93
    assert rates["difference coverage"] >= 0.93
    assert max(rates["width"], rates["difference width"]) <= 1.5
    assert rates["false alarms"] <= 0.05


@pytest.mark.parametrize("name", simulation.UNLIKE)
def test_unlike_models_of_equal_fid_are_not_ranked_by_their_bias(trials, name):
    ranked = simulation.rankings(trials[name])
    assert ranked["by the verdict"] <= 0.05 < 0.3 < ranked["by the interval"]

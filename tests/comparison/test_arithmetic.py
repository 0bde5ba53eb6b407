import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from runner.comparison.gap import Gap
from runner.comparison.gates import judge
from runner.results import Metric
from runner.scoring.intervals import Observed, Spread, difference_spread, interval, student_quantile
from tests.comparison.runs import normal

counts, seeds = st.integers(2, 60), st.integers(0, 999)


def metric(value, direction="lower", **details):
    described = {"definition": "fid", "summary": "", "count": 100, "comparable": True}
    return Metric(value=value, direction=direction, details=details, **described)


def paired_gap(first, second):
    groups = np.arange(len(first))
    found = difference_spread(Observed(first, groups), Observed(second, groups))
    return Gap(metric(first.mean()), metric(second.mean()), found)


@given(st.integers(1, 4000) | st.integers(1, 10**7), st.floats(1e-5, 0.2))
def test_the_quantile_is_students_at_any_degrees(degrees, tail):
    assert student_quantile(degrees, tail) == pytest.approx(stats.t.isf(tail, degrees), rel=1e-8)


@given(counts, seeds)
def test_shared_samples_give_the_paired_t_interval(count, seed):
    first, second = normal(seed, count), normal(seed + 1, count)
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert paired_gap(first, second).interval() == pytest.approx(tuple(expected))


@given(counts, counts, seeds)
def test_separate_samples_give_the_error_of_welch(count, other, seed):
    first, second = normal(seed, count), 3 * normal(seed + 1, other)
    found = difference_spread(Observed(first, np.arange(count)), Observed(second, count + np.arange(other)))
    assert found.error == pytest.approx(np.hypot(stats.sem(first), stats.sem(second)))
    assert found.degrees == min(count, other) - 1


@given(counts, st.integers(2, 5), seeds)
def test_copies_within_a_group_add_no_evidence(count, copies, seed):
    runs = normal(seed, count), normal(seed + 1, count)
    found = difference_spread(*(Observed(run.repeat(copies), np.arange(count).repeat(copies)) for run in runs))
    assert found.margin() == pytest.approx(paired_gap(*runs).spread.margin())


@given(st.integers(3, 60), seeds)
def test_a_distances_interval_is_longer_on_the_side_of_the_tail_and_reaches_up_as_a_square(count, seed):
    values, groups = np.exp(2 * normal(seed, count)), list(map(str, range(count)))
    values *= np.sign(stats.skew(values))
    plain, skewed = interval(0, values, groups), interval(0, values, groups, skewed=True)
    assert skewed[0] == plain[0] and skewed[1] > plain[1]
    low, high = interval(0, -values, groups, skewed=True)
    assert low < plain[0] and high == pytest.approx(1.25 * plain[1])
    centre = 3 * plain[1]
    root = centre**0.5 + plain[1] / (2 * centre**0.5)
    assert interval(centre, -values, groups, skewed=True)[1] == pytest.approx(root**2)


@given(st.floats(-9, 9), st.sampled_from(["lower", "higher"]))
def test_swapping_the_runs_swaps_the_verdict(shift, direction):
    first, second, spread = metric(10, direction), metric(10 + shift, direction), Spread(1, 50)
    verdicts = {Gap(first, second, spread).verdict, Gap(second, first, spread).verdict}
    assert verdicts == ({"better", "worse"} if abs(shift) > spread.margin() else {"no clear difference"})


@pytest.mark.parametrize(
    ("limit", "verdict", "outcome"),
    [
        (19.5, "worse", "failed"),
        (9, "depends on sample count", "undecided"),
        (None, "depends on sample count", "undecided"),
    ],
)
def test_a_difference_that_bias_could_explain_is_not_called(limit, verdict, outcome):
    gap = Gap(metric(10, extrapolated=limit and 9), metric(20, extrapolated=limit), Spread(1, 99))
    gate = judge(gap, 0, 1, 100)
    assert (gap.verdict, gate.outcome, bool(gate.samples_needed)) == (verdict, outcome, outcome == "undecided")


def test_a_regression_that_bias_hides_does_not_pass():
    gap = Gap(metric(20, extrapolated=5), metric(20, extrapolated=15), Spread(1, 99))
    assert (gap.verdict, judge(gap, 0, 1, 100).outcome) == ("depends on sample count", "undecided")


def test_the_detectable_regression_fails_the_gate_four_times_in_five():
    random = np.random.default_rng(0)
    null = [paired_gap(*random.normal(size=(2, 100))) for _ in range(1000)]
    detectable = np.mean([judge(gap, 0, 2, 100).detectable for gap in null])
    shifted = [Gap(gap.base, metric(gap.other.value + detectable), gap.spread) for gap in null]
    assert 0.76 < np.mean([judge(gap, 0, 2, 100).outcome == "failed" for gap in shifted]) < 0.84


def test_ten_gates_together_raise_few_false_alarms():
    runs = np.random.default_rng(0).normal(size=(400, 10, 2, 30))
    alarms = [any(judge(paired_gap(*pair), 0, 10, 30).outcome == "failed" for pair in trial) for trial in runs]
    assert np.mean(alarms) <= 0.05


@given(st.floats(0.05, 2))
def test_the_samples_asked_for_are_the_fewest_that_resolve_the_margin(margin):
    def gate(samples):
        return judge(Gap(metric(1), metric(1 + margin), Spread((20 / samples) ** 0.5, samples - 1)), margin, 1, samples)

    needed = gate(20).samples_needed
    assert [gate(count).outcome for count in (needed - 2, needed + 1)] == ["undecided", "passed"]


def test_noise_that_samples_do_not_shrink_is_said_to_be_out_of_reach():
    gate = judge(Gap(metric(1), metric(1), Spread(1, 99, extra_variance=0.5)), 0.1, 1, 100)
    assert (gate.outcome, gate.samples_needed) == ("undecided", None)
    assert "widen the margin" in gate.message

import numpy as np
import pytest

import runner
from runner.comparison.fewest_steps import fewest_steps
from runner.contract.errors import InputError
from runner.results.record import read_record
from tests.comparison.runs import make_run, normal


def runs_losing(folder, losses, noise=1.0, **sampler):
    """By steps: how much CLIP score is lost on average."""
    runs = []
    for steps, loss in losses.items():
        scatter = noise * normal(steps)
        scores = 30 + normal(0) + scatter - scatter.mean() - loss
        runs.append(
            make_run(
                folder / "-".join(map(str, [steps, *sampler.values()])), sampler={"steps": steps} | sampler, clip=scores
            )
        )
    return runs


def answer(runs, **options):
    [found] = runner.compare(*runs, vary="steps", **options).fewest_steps
    return found


@pytest.mark.parametrize("order", [(20, 4, 12, 8), (4, 8, 12, 20)])
def test_the_fewest_steps_within_the_margin_are_named_in_any_order(tmp_path, order):
    losses = {20: 0, 12: 0.05, 8: 0.2, 4: 2}
    found = answer(runs_losing(tmp_path, {steps: losses[steps] for steps in order}), no_worse_within="clip:0.5")
    assert (found.against_steps, found.steps) == (20, 8)
    assert found.message == (
        "The fewest steps shown to be no worse than 20 (20), within 0.5 in clip: 8. At 4 it is worse in clip."
    )


def test_no_clear_difference_is_not_taken_for_no_worse(tmp_path):
    runs = runs_losing(tmp_path, {20: 0, 8: 0}, noise=10)
    assert runner.compare(*runs, vary="steps").contrasts[0].metrics["clip"].verdict == "no clear difference"
    for margins in ({}, {"clip": 0.5}):
        found = answer(runs, no_worse_within=margins)
        assert (found.steps, found.runs[0].finding) == (None, "not shown")
        assert "may lose up to" in found.message


def test_a_pass_below_a_failure_does_not_count(tmp_path):
    found = answer(runs_losing(tmp_path, {20: 0, 12: 2, 8: 0}), no_worse_within="clip:0.5")
    assert (found.steps, [run.finding for run in found.runs]) == (None, ["worse", "no worse"])


def test_each_series_has_its_own_answer(tmp_path):
    runs = runs_losing(tmp_path, {20: 0, 8: 0}, guidance=3) + runs_losing(tmp_path, {20: 0, 8: 2}, guidance=7)
    found = runner.compare(*runs, vary="steps,guidance", no_worse_within="clip:0.5").fewest_steps
    assert [(series.against, series.steps) for series in found] == [("20-3", 8), ("20-7", None)]


def test_fid_that_cannot_be_extrapolated_shows_nothing(tmp_path):
    fid = {"value": 20, "details": {"extrapolated": None}}
    runs = [make_run(tmp_path / str(n), sampler={"steps": n}, fid=fid | {"influence": normal(n)}) for n in (20, 8)]
    found = answer(runs, no_worse_within="fid:5")
    assert found.steps is None and "an unknown amount in fid" in found.message


def test_a_loss_as_large_as_the_margin_is_rarely_called_no_worse(tmp_path):
    records = [read_record(run) for run in runs_losing(tmp_path, {20: 0, 12: 0, 8: 0, 4: 0})]
    random, wrong = np.random.default_rng(0), 0
    for _ in range(1000):
        for record, loss in zip(records, (0, 0.5, 0.5, 0.5), strict=True):
            record.columns["clip"] = random.normal(30 - loss, size=200)
            record.evaluation.metrics["clip"].value = record.columns["clip"].mean()
        [found] = fewest_steps(records, {"sampler.steps": [20, 12, 8, 4]}, {"clip": 0.5})
        wrong += found.steps is not None
    assert 10 <= wrong <= 40


def test_a_margin_without_an_answer_is_refused_before_any_run(home, tmp_path):
    with pytest.raises(InputError, match="differ in steps alone"):
        runner.compare(*(make_run(tmp_path / m, model=m, clip=normal(0)) for m in "ab"), no_worse_within="clip:1")
    for options in ({"steps": 4}, {"steps": [8, 4], "metrics": "lpips"}):
        with pytest.raises(InputError, match=r"several steps|measured metric 'ssim'"):
            runner.sweep("demo", output="out", no_worse_within="ssim:0.1", **options)
    assert not (tmp_path / "out").exists()

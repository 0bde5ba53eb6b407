"""The panel check, calibration, utility and summary, on made-up rows."""

import json
from math import log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from runner.clocks import load_clock
from runner.contract.errors import IntegrityError, RunnerError
from runner.genode.calibration import calibrate, read_calibrations
from runner.genode.candidates import from_policy
from runner.genode.cells import paired_cells
from runner.genode.identities import clock_rng_seed
from runner.genode.panel import check_panel
from runner.genode.rows import Row, read_rows
from runner.genode.utility import summary, utility

CONTEXTS = dict.fromkeys("ab", np.zeros(1, np.float32))


def row(context, schedule, metrics, split="validation", nfe=4, **fields):
    metrics = metrics if isinstance(metrics, dict) else {"crps": metrics, "mase": metrics}
    common = {"task": "weather_daily", "backbone": "b", "solver": "euler", "seed": 0, "ensemble_size": 2}
    own = {"context_id": context, "schedule_key": schedule, "metrics": metrics, "split": split, "nfe": nfe}
    labels = {"reference_id": "r", "measurement_protocol": "p"}
    return Row(common | labels | load_clock("uniform", nfe) | own | fields, f"row {context}/{schedule}")


def pair(context, anchor, candidate, **fields):
    return [row(context, "uniform", anchor, **fields), row(context, "policy", candidate, **fields)]


# Gains of +1 and -1, so the reward's scale is 1.
TRAINING = [*pair("t0", np.e, 1, split="train"), *pair("t1", 1, np.e, split="calibration")]


def test_metrics_are_averaged_before_they_are_compared_and_settings_weigh_the_same():
    rows = [*pair("a", 2, 1), *pair("a", 2, 3, clock_replicate=1), *pair("a", 6, 2, seed=1), *pair("b", 1, 1)]
    cells = paired_cells([*rows, *pair("a", 3, 1, nfe=8)])
    assert utility(cells, calibrate(TRAINING)) == pytest.approx((log(4 / 2) / 2 + log(3)) / 2, abs=1e-5)


def test_calibration_uses_training_rows_only_and_weighs_each_nfe_equally():
    fitted = calibrate([*TRAINING, *pair("t2", 2, 2, split="train", nfe=8), *pair("v", 100, 1)])["euler"]
    assert (fitted.floors, fitted.reward_scale) == ([2e-6, 2e-6], pytest.approx(0.5**0.5, abs=1e-5))
    assert (fitted.calibration_contexts, fitted.calibration_nfes) == (["t0", "t1", "t2"], [4, 8])


@pytest.mark.parametrize(
    ("task", "better", "reward"),
    [
        ("cifar10", {"kid": -3}, 3),
        ("sana", {"preference": 4, "alignment": 0}, 2),
        ("molecule_3d_set1", {"kabsch_rmsd_3d": np.exp(-1)}, 0.4),
    ],
)
def test_each_family_has_its_own_gain(task, better, reward):
    from runner.genode.objectives import OBJECTIVES

    def level(value):
        return dict.fromkeys(OBJECTIVES[task].weights, np.exp(value) if "molecule" in task else value)

    training = [r for gain in (-1, 1) for r in pair(f"t{gain}", level(0), level(gain), task=task, split="train")]
    cells = paired_cells(pair("a", level(0), level(0) | better, task=task))
    assert utility(cells, calibrate(training)) == pytest.approx(reward, abs=1e-4)


@given(st.lists(st.floats(0.1, 10), min_size=2, max_size=9, unique=True))
def test_the_summary_has_students_interval(errors):
    cells = paired_cells([one for index, error in enumerate(errors) for one in pair(str(index), 1, error)])
    calibrations = calibrate(TRAINING)
    rewards = [calibrations["euler"].reward(cell) for cell in cells[1::2]]
    line = summary(cells, calibrations)[0]
    margin = stats.t.ppf(0.975, len(errors) - 1) * np.std(rewards, ddof=1) / len(errors) ** 0.5
    assert line["reward_ci95"] == pytest.approx([np.mean(rewards) - margin, np.mean(rewards) + margin])
    assert line["differences"]["crps"]["value"] == pytest.approx(np.mean(errors) - 1)


def test_one_unit_has_no_interval_and_on_imagenet_it_is_a_whole_panel():
    classes = [{"task": "imagenet64", "class_id": label, "panel_id": "p"} for label in range(1000)]
    cells = paired_cells([one for c in classes for one in pair(str(c["class_id"]), {"kid": 2}, {"kid": 1}, **c)])
    training = [r for kid in (0, 2) for r in pair(f"t{kid}", {"kid": 1}, {"kid": kid}, split="train", **classes[kid])]
    line = summary(cells, calibrate(training))[0]
    assert (line["paired_contexts"], line["independent_units"], line["reward_mean"]) == (1000, 1, 1)
    assert line["reward_ci95"] is line["reward_standard_error"] is None
    partial = summary(cells[2:], calibrate(training))[0]
    assert (partial["paired_contexts"], partial["independent_units"], partial["reward_mean"]) == (999, 0, 1)
    assert partial["reward_ci95"] is partial["differences"]["kid"]["ci95"] is None


@pytest.mark.parametrize(
    ("training", "message"),
    [
        (TRAINING[:2], "row t0/uniform: .*reward_scale is 0"),
        (TRAINING[::2], "row t0/uniform: .*schedule_key uniform"),
        (TRAINING[1:], "row t0/policy: its seed has no uniform anchor"),
        ([*TRAINING, row("t0", "uniform", 1, "train", seed=7)], "row t0/policy: .*no row for the seed 7"),
        (pair("t0", 0, 1, split="train"), "row t0/uniform: .*floors"),
        ([*TRAINING, *pair("t2", 1, 2, split="train", backbone="c")], "row t2/uniform: task or backbone"),
        (pair("t", *[{"preference": 1, "alignment": 1}] * 2, split="train", task="sana"), "component_scales"),
    ],
)
def test_evidence_that_cannot_calibrate(training, message):
    with pytest.raises(RunnerError, match=message):
        calibrate(training)


def test_a_saved_calibration_refuses_its_own_contexts_and_other_backbones(tmp_path):
    fitted = calibrate(TRAINING)["euler"]
    for content in (fitted.model_dump(), {"reward_calibrations": {"euler": fitted.model_dump()}}):
        (tmp_path / "saved.json").write_text(json.dumps(content))
        assert read_calibrations(tmp_path / "saved.json") == {"euler": fitted}
    with pytest.raises(IntegrityError, match="row t0/uniform: its context_id was used in calibration"):
        fitted.check(row("t0", "uniform", 1))
    with pytest.raises(IntegrityError, match="row a/uniform: the calibration's backbone"):
        fitted.check(row("a", "uniform", 1, backbone="c"))


def test_changed_rows_of_a_bundle_are_refused(tmp_path):
    (tmp_path / "all.json").write_text(
        json.dumps({"rows": TRAINING, "collection_manifest": {"measurements_sha256": "0"}})
    )
    with pytest.raises(IntegrityError, match="measurements_sha256"):
        read_rows(tmp_path / "all.json")


def density(context, solver, nfe, *, seed, request_id):
    return np.random.default_rng(clock_rng_seed(seed, request_id)).dirichlet(np.ones(64))


def single_clock(rows):
    rows[1] |= rows[1].pop("sample_clocks")[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.pop(), "incomplete: for row b/uniform, .*clock_replicate 1"),
        (lambda rows: rows.append(rows[0]), "row a/uniform repeats"),
        (lambda rows: rows[0].update(seed=5), "row a/uniform is outside the panel: .*seed 5"),
        (lambda rows: rows[1].update(clock_replicate=2), "outside the panel: .*clock_replicate 2"),
        *(
            (lambda rows, field=field, value=value: rows[1].update({field: value}), f"row a/uniform: {field} differs")
            for field, value in {
                "task": "traffic_hourly",
                **dict.fromkeys(["backbone", "measurement_protocol", "reference_id"], "other"),
                **{
                    name: {} for name in ["backbone_binding", "image_objective", "molecule_feature_map", "sample_block"]
                },
            }.items()
        ),
        (lambda rows: rows[0].update(ensemble_size=3), "row a/uniform: ensemble_size differs"),
        (lambda rows: rows[1].update(selection_checkpoint_id="other"), "a/uniform: selection_checkpoint_id"),
        (lambda rows: rows[1]["sample_clocks"].pop(), "a/uniform: sample_clocks has 1 clocks"),
        (single_clock, "a/uniform: sample_clocks is missing"),
        (lambda rows: rows[3].update(sample_clocks=rows[1]["sample_clocks"]), "a/uniform: clock_request_id repeats"),
        (lambda rows: rows[1]["sample_clocks"][0].update(clock_seed=1), "a/uniform: density_mass differs when"),
        (lambda rows: rows[1]["sample_clocks"][0].update(time_grid=[0, 1]), "a/uniform: time_grid"),
        (lambda rows: rows[2].update(metrics={"crps": 2, "mase": 1}), "row a/uniform: metrics differ between"),
        (
            lambda rows: [r.update(metrics={"crps": 1 + 1e-11, "mase": 1}) for r in rows],
            "a/uniform: metrics.crps is 1e-11",
        ),
    ],
)
def test_the_panel_check(spoil, message):
    panel, candidate, rows = [row(context, "uniform", 1) for context in "ab"], from_policy(density, stochastic=True), []
    for anchor in panel:
        for replicate in range(2):
            partner, _ = candidate.draw(anchor, CONTEXTS["a"], 0, replicate)
            rows += [Row(anchor | {"clock_replicate": replicate}, anchor.label), partner]
    check_panel(rows, panel, candidate, CONTEXTS, 2)
    spoil(rows)
    with pytest.raises(RunnerError, match=message):
        check_panel(rows, panel, candidate, CONTEXTS, 2)

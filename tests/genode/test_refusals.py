"""What collection and reports refuse before any stage starts. The checkpoint here is never opened."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import runner
from runner.clocks import load_clock
from runner.contract.errors import InputError, IntegrityError, RunnerError
from runner.evaluators import build_collector, build_evaluator, measurement_identity
from runner.genode.collector import Collector
from runner.genode.configs import CollectorConfig, ReportConfig
from runner.genode.evaluator import Evaluator
from runner.genode.objectives import OBJECTIVES
from runner.options import Setup
from tests.genode.study import forecast_study, made_up_trajectories, made_up_tsf, molecule_study

ABSENT = ...  # Its text, unlike an object's, gives a test the same id in every process.
FLAT = [1 / 64] * 64
LATE = load_clock("late_p_2", 4)


def change(table, changes):
    table |= changes
    for key in [key for key, value in changes.items() if value is ABSENT]:
        del table[key]


@pytest.fixture
def study(request, home, tmp_path):
    (checkpoint := tmp_path / "model.pt").write_bytes(bytes(2000))
    if getattr(request, "param", None) == "molecule":
        trajectories = made_up_trajectories()
        return molecule_study(tmp_path, checkpoint, trajectories, trajectories[0, 0]).planned(0, 2)
    (tmp_path / "series.tsf").write_text(made_up_tsf())
    return forecast_study(tmp_path, checkpoint, tmp_path / "series.tsf").planned(0, 2)


class Report:
    """The files of a report on a study's anchors, with made-up metrics."""

    def __init__(self, study):
        self.study = study
        collector = Collector(CollectorConfig.read(study.write()), Setup())
        metrics = dict.fromkeys(OBJECTIVES[study.task].weights, 1.0)
        self.rows = [collector.accept(request)[0] | {"metrics": metrics} for request in study.requests[::2]]
        study.cases = {measurement_identity(row): study.cases[row["collection_request_id"]] for row in self.rows}
        self.second_case = study.cases[measurement_identity(self.rows[1])]

    def write(self):
        config = self.study.write()
        del config["templates"]
        (self.study.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, self.rows)))
        return config | {"rows": "rows.jsonl", "clock_seed": 0}

    def refuses(self, message, **changes):
        change(config := self.write(), changes)
        with pytest.raises(RunnerError, match=message):
            build_evaluator(config)
        assert not (self.study.folder / "collected").exists()


@pytest.fixture
def report(study):
    return Report(study)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"split": "test"}, "split"),
        ({"task": "weather"}, "task"),
        ({"task": "traffic_hourly"}, "task"),
        ({"solver": "rk2"}, "solver"),
        ({"solver": "heun", "nfe": 5}, "nfe"),
        ({"nfe": True}, "nfe"),
        ({"ensemble_size": 0}, "ensemble_size"),
        ({"seed": 1.0}, "seed"),
        ({"measurement_protocol": ""}, "measurement_protocol"),
        ({"backbone": "other"}, "backbone"),
        ({"metrics": {"crps": 1}}, "metrics.mase is missing"),
        ({"metrics": {"crps": float("nan"), "mase": 1}}, "metrics.crps"),
        ({"metrics": {"crps": -1, "mase": 1}}, "metrics.crps"),
        ({"note": float("inf")}, "note"),
        ({"reward_metrics": {}}, "reward_metrics"),
        ({"reward_estimator": "x"}, "reward_estimator"),
        ({"density_mass": FLAT[1:]}, "density_mass"),
        ({"density_mass": ABSENT}, "density_mass"),
        ({"time_grid": [0, 0.25, 0.5 + 1e-15, 0.75, 1]}, "time_grid"),
        (LATE, "density_mass is not that of the clock uniform"),
        ({"sample_clocks": [LATE] * 3}, "sample_clocks"),
        ({"sample_seeds": [1, 2, 3]}, "sample_seeds"),
        ({"reference_id": "other"}, "measurement_identity"),
    ],
)
def test_a_bad_anchor(report, changes, field):
    change(report.rows[1], changes)
    report.refuses(f"rows.jsonl, row 2: .*{field}")


@pytest.mark.parametrize(
    "changes",
    [
        {"backbone": "other"},
        {"reference_id": "other"},
        {"example_idx": -1},
        {"target_sha256": ABSENT},
        {"collection_batch_size": 2},
        {"sample_seed_values": [1, 2, 4]},
        {"sample_seed_values": [1, 2]},
    ],
    ids=str,
)
def test_a_bad_case(report, changes):
    change(report.second_case, changes)
    report.refuses(f"row 2: .*{next(iter(changes))}")


@pytest.mark.parametrize("study", ["molecule"], indirect=True)
@pytest.mark.parametrize("changes", [{"ensemble_size": 1}, {"molecule_feature_map": ABSENT}, {"sample_seeds": [1]}])
def test_a_bad_molecule_anchor(report, changes):
    change(report.rows[1], changes)
    report.refuses(f"row 2: {next(iter(changes))}")


@pytest.mark.parametrize("study", ["molecule"], indirect=True)
def test_molecule_rows_from_outside_a_collection_offset_their_seeds_by_example(report):
    del report.rows[2]["collection_seed"]
    evaluator = Evaluator(ReportConfig.read(report.write()), Setup())
    offsets = [
        evaluator.prepare(evaluator.anchors[i], evaluator.cases[i], "").seeds[1] - report.rows[i]["seed"]
        for i in (2, 3)
    ]
    assert offsets == [10_001, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"checkpoint_sha256": "0" * 64},
        {"checkpoint": "gone.pt"},
        {"adapter": "some/gone.py"},
        {"dataset_root": "gone"},
        {"time_feature_mode": "clock"},
        {"backbone_id": ABSENT},
    ],
    ids=str,
)
def test_a_bad_runtime(report, changes):
    change(report.study.entry, changes)
    report.refuses(f"backbones.main: {next(iter(changes))}")


@pytest.mark.parametrize(
    "changes", [{"extra": 1}, {"clock_seed": ABSENT}, {"clock_seed": True}, {"clock_replicates": 0}], ids=str
)
def test_a_bad_config(report, changes):
    report.refuses(f"The config: {next(iter(changes))}", **changes)


def test_missing_and_repeated_rows(report):
    report.refuses("gone.jsonl cannot be read", rows="gone.jsonl")
    report.rows.append(report.rows[0])
    report.refuses("row 5 repeats .*row 1: context_id")
    report.rows = [report.rows[0] | {"schedule_key": "late_p_2"}]
    report.refuses("no row has the schedule_key uniform")
    report.rows = []
    report.refuses("has no rows")


def test_bad_contexts(report):
    del report.study.contexts["context-1"]
    report.refuses("row 3: .* no entry for its context_id")
    report.study.contexts["context-1"] = [np.nan]
    report.refuses("embeddings")
    np.savez("pickled.npz", context_ids=np.array(["a"], object), embeddings=[[0]])
    report.refuses("not a table of contexts", contexts="pickled.npz")
    np.savez("twice.npz", context_ids=["a", "a"], embeddings=[[0], [0]])
    report.refuses("context_ids are not distinct", contexts="twice.npz")


def test_an_existing_output_is_refused(study):
    collector_config, report_config = study.write(), Report(study).write()
    (study.folder / "collected").mkdir()
    for build, config in ((build_collector, collector_config), (build_evaluator, report_config)):
        with pytest.raises(InputError, match=r"output: .* exists"):
            build(config)


@pytest.mark.parametrize("name", ["../up", "/tmp", ".", "", "stages", None])
def test_an_id_that_is_no_folder_name(report, name):
    with pytest.raises(InputError, match="checkpoint_id"):
        Evaluator(ReportConfig.read(report.write()), Setup()).claim("checkpoint_id", name)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda *_, **__: FLAT[1:], "row 1: density_mass has 63"),
        (lambda *_, **__: np.random.default_rng().dirichlet(np.ones(64)), "row 1: density_mass differs between"),
        (lambda context: FLAT, "row 1: Your policy failed: TypeError"),
        (SimpleNamespace(policy_kind="random", density=print), "policy_kind is 'random'"),
        (3, "not a function"),
        ("gone.py:density", "no file gone.py"),
    ],
)
def test_a_bad_candidate(report, policy, message):
    with pytest.raises(InputError, match=message):
        runner.measure(report.write(), policy=policy)
    assert not (report.study.folder / "collected").exists()


def test_an_incomplete_panel_is_refused_before_anything_is_measured(report, cli):
    (cli.folder / "evidence.json").write_text(json.dumps(report.rows))
    del report.rows[2]
    (cli.folder / "config.json").write_text(json.dumps({"factory": "any:factory", "config": report.write()}))
    refusal = cli("measure", "config.json", "--clock", "late_p_2", "--evidence", "evidence.json", expect=3).stderr
    assert "incomplete: for evidence.json, row 3, no row has context_id 'context-1'" in refusal


@pytest.mark.parametrize(
    ("table", "changes", "field"),
    [
        ("templates", None, "templates.json has no entry for its request_id"),
        ("cases", None, "cases.json has no entry for its request_id"),
        ("templates", {"metrics": {}}, "metrics"),
        ("templates", {"nfe": 8}, "contradicts it in nfe"),
        ("templates", {"ensemble_size": 2}, "ensemble_size"),
        ("templates", {"sample_block": {"seeds": [1]}}, "sample_block.seeds"),
        ("templates", {"reference_id": ABSENT}, "reference_id"),
    ],
)
def test_a_bad_request_stops_a_plan_before_it_starts(study, table, changes, field):
    key = study.requests[-1]["request_id"]
    change(getattr(study, table)[key], changes) if changes else getattr(study, table).pop(key)
    with pytest.raises(RunnerError, match=f"Request {key}: .*{field}"):
        runner.collect(study.write(), plan="plan.json")
    assert not (study.folder / "collected").exists()


def test_a_request_without_its_context_and_a_changed_plan(study):
    del study.contexts["context-1"]
    with pytest.raises(InputError, match=r"Request .* no entry for its context_id"):
        runner.collect(config := study.write(), plan="plan.json")
    plan = study.folder / "plan.json"
    plan.write_text(plan.read_text().replace('"nfe": 4', '"nfe": 6', 1))
    with pytest.raises(IntegrityError, match="plan_sha256"):
        runner.collect(config, plan=plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["weather_daily"], "no default model"),
        (["molecule_3d_set3", "--model", "model.pt"], "no default data"),
        (["traffic_hourly", "--model", "model.pt", "--solver", "heun", "--steps", 5], "nfe cannot be 5"),
        (["traffic_hourly", "--model", "model.pt", "--solver", "ipndm"], "no solver 'ipndm'"),
        (["solar_energy_10m", "--model", "model.pt", "--checkpoint", "model.pt"], "needs an adapter"),
        (["solar_energy_10m", "--model", "model.pt", "--metrics", "fid"], "no metric 'fid'"),
    ],
)
def test_wrong_options_of_run(study, cli, arguments, message):
    assert message in cli("run", "--task", *arguments, expect=2).stderr

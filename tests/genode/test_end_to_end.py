"""Collect, measure and run, as a user does, on small backbones trained on real data."""

import json
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import runner
from runner import evaluators
from runner.contract.errors import InputError
from runner.digests import digest_json
from runner.scoring.intervals import interval
from tasks.sequences.trajectories import read_xyz
from tests import inside
from tests.command import ROOT, Command, rows_of, values_of
from tests.genode.study import forecast_study, molecule_study, numbered, water_molecules, xyz_text

pytestmark = pytest.mark.slow

POLICY = """
import numpy as np
from runner.evaluators import clock_rng_seed

def density(context, solver, nfe, *, seed, request_id):
    return np.random.default_rng(clock_rng_seed(seed, request_id)).dirichlet(np.full(64, 1 + abs(context[0])))
"""


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def models(shared_files, python_of):
    script = ROOT / "tests/generator/sequence_models.py"
    train = [python_of("generator"), script, shared_files / "tsf/sample.tsf", shared_files / "xyz/water.xyz"]
    return inside.made_once(
        "sequence-models",
        script.read_bytes() + (ROOT / "tests/genode/study.py").read_bytes(),
        lambda folder: subprocess.run([*train, folder], env=inside.variables("generator"), check=True),
    )


@pytest.fixture(scope="module")
def waters(shared_files):
    return water_molecules(read_xyz("water", numbered((shared_files / "xyz/water.xyz").read_text())).frames)


@pytest.fixture(scope="module")
def forecasts(models, shared_files, tmp_path_factory):
    """A collected study."""
    folder = tmp_path_factory.mktemp("forecasts")
    study = forecast_study(folder, models / "forecast.pt", shared_files / "tsf/sample.tsf")
    study.planned(settings=[("euler", 4), ("heun", 4)]).write()
    Command(folder)("collect", "collect.json", "--plan", "plan.json", "--again", "--backend", "local")
    return study


def test_forecast_anchors_replay_in_a_new_process_and_give_a_report(forecasts, cli, backend):
    collected = forecasts.folder / "collected"
    bundle = read(collected / "collection.json")
    assert bundle["collection_manifest"]["measurements_sha256"] == digest_json(bundle["rows"])
    assert bundle["collection_manifest"]["complete_solves"] == 3 * len(forecasts.requests)

    arguments = ["--evidence", collected / "collection.json", "--output", "out", "--backend", backend]
    report = cli.json("measure", collected / "measure.json", "--clock", "late_p_2", *arguments)
    rows = read(cli.folder / "out/late_p_2/measurements.json")
    assert [row["schedule_key"] for row in rows] == ["uniform", "policy"] * 12
    assert (report["selection_groups"], report["candidate_trajectories"]) == (6, 36)
    assert report["measurements_sha256"] == digest_json(rows)
    assert read(cli.folder / "out/late_p_2/policy-11/metrics.json") == rows[-1]["metrics"] != rows[-2]["metrics"]
    # The plan gave this clock to one validation context too, on the same noise.
    planned = [row for row in bundle["rows"] if (row["context_id"], row["schedule_key"]) == ("context-3", "late_p_2")]
    measured = [row for row in rows[1::2] if row["context_id"] == "context-3"]
    assert [row["metrics"] for row in measured] == [row["metrics"] for row in planned]
    lines = [line for line in report["summary"] if line["schedule"] == "deterministic"]
    assert report["utility"] == pytest.approx(np.mean([line["reward_mean"] for line in lines]))


def test_molecules_collect_then_measure_a_stochastic_policy(models, waters, cli, engine):
    study = molecule_study(cli.folder, models / "molecule.pt", waters, np.load(models / "reference.npy"), 80)
    study.planned(settings=[("dpmpp2m", 3)], repeats=1).write()
    (cli.folder / "policy.py").write_text(POLICY)
    said = cli("collect", "collect.json", "--plan", "plan.json", "--again", "--backend", "docker").stdout
    offered = shlex.split(said.split("For a report: runner ")[1])[:-2]
    assert "Utility" in cli(*offered, "--policy", "policy.py:density", "--stochastic", "--backend", "docker").stdout
    [path] = cli.folder.glob("collected/report/density-*/measurements.json")
    candidates = read(path)[1::2]
    assert [row["clock_replicate"] for row in candidates] == [0, 1, 2, 3] * 3
    assert len({clock["clock_request_id"] for row in candidates for clock in row["sample_clocks"]}) == 36
    assert len({row["metrics"]["kabsch_rmsd_3d"] for row in candidates}) == 12
    assert sorted(folder.name for folder in path.parent.glob("anchor-*")) == ["anchor-0", "anchor-4", "anchor-8"]


def test_anchors_that_do_not_replay_are_refused_and_the_offered_command_repairs_them(forecasts, cli):
    config = read(forecasts.folder / "collected/measure.json")["config"]
    rows = [json.loads(line) for line in Path(config["rows"]).read_text().splitlines()]
    rows[2]["metrics"]["mase"] += 1e-11
    (cli.folder / "rows.json").write_text(json.dumps(rows))
    (cli.folder / "report.json").write_text(json.dumps(config | {"rows": "rows.json", "output": "out"}))
    refusal = cli("measure", "report.json", "--clock", "uniform", "--backend", "local", expect=3).stderr
    assert "rows.json, row 3: metrics.mase does not replay" in refusal
    assert not list(cli.folder.glob("out/*/measurements.json"))

    again = cli.json(*shlex.split(refusal.splitlines()[-1])[1:])
    assert again["largest_change"] == pytest.approx(1e-11, rel=0.01)
    calibration = forecasts.folder / "collected/collection.json"
    assert runner.measure(again["report_config"], clock="uniform", calibration=calibration)["utility"] == 0


def test_the_callbacks_keep_one_stage(forecasts, python_of, tmp_path, monkeypatch):
    from runner.backends.local import LocalBackend

    starts, start = [], LocalBackend.start
    monkeypatch.setattr(LocalBackend, "start", lambda *arguments: starts.append(1) or start(*arguments))
    collected, python = forecasts.folder / "collected", {"python": str(python_of("generator"))}
    config = read(forecasts.folder / "collect.json") | {"contexts": str(collected / "contexts.npz")}
    with evaluators.build_collector(config | python | {"output": str(tmp_path / "rows")}) as collect:
        assert list(map(collect, forecasts.requests[:5])) == read(collected / "collection.json")["rows"][:5]
        with pytest.raises(InputError, match=r"request_id .* is taken"):
            collect(forecasts.requests[0])

    def density(context, solver, nfe, *, seed, request_id):
        return np.arange(1, 65) / 2080

    config = read(collected / "measure.json")["config"] | python | {"output": str(tmp_path / "reports")}
    with evaluators.build_evaluator(config) as evaluate:
        rows = evaluate(SimpleNamespace(checkpoint_id="now", policy_kind="deterministic", density=density))
        earlier = evaluate(SimpleNamespace(checkpoint_id="then", student_kind="GICO-det-policy", density=density))
    assert len(starts) == 2
    assert rows == read(tmp_path / "reports/now/measurements.json")
    assert [row["metrics"] for row in rows] == [row["metrics"] for row in earlier]
    assert (earlier[1]["schedule_key"], earlier[1]["student_kind"]) == ("student", "GICO-det-policy")
    request = read(tmp_path / "reports/now/request.json")
    assert request["requests"][0].keys() == {"anchor", "policy", "clocks", "context", "case"}


def test_a_context_from_another_machine_is_refused(forecasts, cli):
    files = [forecasts.folder / "collect.json", "--plan", forecasts.folder / "plan.json"]
    refusal = cli("collect", *files, "--output", "out", expect=3).stderr
    assert f"Request {forecasts.requests[0]['request_id']}: The context of context_id 'context-0'" in refusal
    assert "--again --output" in refusal


def test_run_finds_the_trained_forecaster_better_than_the_untrained(models, shared_files, cli):
    command = ["run", "--task", "weather_daily", "--data", shared_files / "tsf/sample.tsf", "--model"]
    trained, untrained = (
        cli.json(*command, models / name, "--output", name) for name in ("forecast.pt", "untrained.pt")
    )
    assert trained["protocol_hash"] == untrained["protocol_hash"] and trained["subject"] != untrained["subject"]
    rows, others = (rows_of(cli.folder / name) for name in ("forecast.pt", "untrained.pt"))
    gains = [other["crps"] - row["crps"] for row, other in zip(rows, others, strict=True)]
    assert interval(np.mean(gains), gains, [row["id"] for row in rows])[0] > 0
    assert len(rows) == trained["counts"]["scored"] == 299
    assert np.mean([row["mase"] for row in rows]) == pytest.approx(values_of(trained)["mase"])
    assert "holds this run already" in cli(*command, models / "forecast.pt", "--output", "forecast.pt").stderr
    cli(*command, models / "forecast.pt", "--output", "forecast.pt", "--clock", "late_p_2", expect=2)


def test_run_on_xyz_files(models, waters, cli):
    (cli.folder / "waters").mkdir()
    for index, frames in enumerate(waters[80:84]):
        (cli.folder / f"waters/{index}.xyz").write_text(xyz_text(frames))
    options = ["--rollout-steps", 4, "--stride", 6, "--solver", "rk2", "--clock", "late_p_2", "--output", "run"]
    result = cli.json(
        "run", "--task", "molecule_3d_set2", "--model", models / "molecule.pt", "--data", "waters", *options
    )
    assert [row["id"] for row in rows_of(cli.folder / "run")][:4] == ["0.xyz:4", "0.xyz:10", "0.xyz:16", "1.xyz:4"]
    assert (result["protocol"]["sampler"]["solver"], len(result["protocol"]["sampler"]["clock"])) == ("heun", 5)
    assert len(result["metrics"]) == 5 and all(metric["ci95"] for metric in result["metrics"].values())


def test_shards_of_a_sequence_task_give_one_processs_rows(models, waters, cli):
    (cli.folder / "water.xyz").write_text(xyz_text(waters[80]))
    command = ["run", "--task=molecule_3d_set2", "--model", models / "molecule.pt", "--data=water.xyz", "--stride=3"]
    for shards in (1, 2):
        cli(*command, "--rollout-steps=2", "--batch-size=2", f"--shards={shards}", f"--output={shards}")
    assert rows_of(cli.folder / "1") == rows_of(cli.folder / "2")
    results = (cli.folder / "2").glob("stages/generate/shard-*/result.json")
    shares = [len(json.loads(result.read_text())["outputs"]["samples"]) for result in results]
    assert sum(shares) == len(rows_of(cli.folder / "1")) > max(shares)


def test_demo_takes_a_clock_and_its_reference_does_not(cli):
    command = ["run", "--task", "demo", "--samples", 2, "--steps", 3, "--reference-steps", 3, "--metrics", "ssim"]
    stock, clocked = cli.json(*command, "--output", "a"), cli.json(*command, "--output", "b", "--clock", "late_p_2")
    assert clocked["protocol"]["sampler"]["clock"] == cli.json("clock", "late_p_2", "--nfe", 3)["time_grid"]
    assert "clock" not in stock["protocol"]["sampler"]
    assert values_of(clocked)["ssim"] < values_of(stock)["ssim"] == pytest.approx(1)


def test_an_adapter_serves_collection(shared_files, cli):
    np.save(cli.folder / "weights.npy", np.float32([0.8, 0.5]))
    study = forecast_study(cli.folder, cli.folder / "weights.npy", shared_files / "tsf/sample.tsf").planned(0, 2)
    study.entry["adapter"] = str(ROOT / "examples/my_forecaster.py")
    study.write()
    runner.collect(cli.folder / "collect.json", plan=cli.folder / "plan.json", again=True)
    report = runner.measure(cli.folder / "collected/measure.json", clock="late_p_8_reversed")
    assert report["utility"] is None and report["summary"][0]["differences"]["crps"]["value"] != 0

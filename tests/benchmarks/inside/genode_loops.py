"""Agreement and speed beside GenODE's own loops, with random weights at its default network size."""

import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from genode.data.otflow_forecast_data import build_monash_forecast_splits
from genode.evaluation import molecule_metrics
from genode.evaluation.otflow_evaluation_support import evaluate_forecast_schedule, load_checkpoint_model

from runner.clocks import time_grid
from runner.contract.measurements import Measurement, tensor_digest
from runner.contract.messages import MountedAsset, Request
from tasks.sequences import forecasts, molecules
from tasks.sequences.molecule_windows import feature_map, step_seed
from tasks.stage import Stage
from tests.command import Command
from tests.generator.sequence_models import forecast_cfg, molecule_cfg, molecule_examples, save
from tests.genode.study import forecast_study, made_up_trajectories, made_up_tsf, write_processed

CPU = torch.device("cpu")
NFE = 8
# History, horizon, series, and the task's batch on a CPU.
FORECASTS = {"weather": (120, 30, 32, 16), "traffic": (336, 168, 8, 4), "solar": (1008, 1008, 2, 1)}


def their_forecasts(checkpoint, root):
    model, cfg = load_checkpoint_model(Path(checkpoint), CPU)
    model.requires_grad_(False)
    sizes = {"history_len": cfg.history_len, "horizon": cfg.prediction_horizon, "stride_train": 1}
    data = build_monash_forecast_splits(
        dataset_root=Path(root), dataset_key="weather_daily", cfg=cfg, time_feature_mode="gap_elapsed", **sizes
    )["val"]

    def measure(index, seed, members, solver, grid):
        settings = {"solver_name": solver, "runtime_nfe": len(grid) - 1, "time_grid": grid, "seed": seed}
        found = evaluate_forecast_schedule(
            model, data, cfg, num_eval_samples=members, example_indices=[index], **settings
        )
        return {name: found[f"forecast_{name}"] for name in ("crps", "mase")}

    return measure


def their_molecules(checkpoint, folder, rollout_steps, stride):
    names = {"dataset_key": "molecule_3d_set1", "stratum": "water", "rollout_steps": rollout_steps, "device": CPU}
    loaded = molecule_metrics.load_molecule_checkpoint_splits(
        checkpoint_path=checkpoint, processed_dir=folder, stride_eval=stride, **names
    )
    parts = {"model": loaded["model"].requires_grad_(False), "cfg": loaded["cfg"], "ds": loaded["splits"]["val"]}
    rollout, seeded = molecule_metrics._sample_molecule_ar_rollout, molecule_metrics._temporary_eval_seed

    def with_step_seeds_of_1_0(seed, **given):
        """That commit still seeds a step with the member's seed plus the step."""
        molecule_metrics._temporary_eval_seed = lambda summed: seeded(step_seed(seed, summed - seed))
        return rollout(seed=seed, **given)

    molecule_metrics._sample_molecule_ar_rollout = with_step_seeds_of_1_0

    def measure(index, seed, members, solver, grid):
        steps = len(grid) - 1
        settings = {"solver_key": solver, "runtime_nfe": steps, "time_grid": grid, "seed": seed - 10_000 * index}
        settings |= {"target_nfe": steps * (2 if solver in ("heun", "midpoint_rk2") else 1)}
        labels = dict.fromkeys(("scheduler_key", "split_phase", "checkpoint_id"), "benchmark")
        found = molecule_metrics.evaluate_molecule_rollout_schedule(
            example_indices=[index], sample_count=members, **parts, **settings, **labels, **names
        )
        return {name.removeprefix("molecule_"): found[name] for name in molecule_metrics.MOLECULE_PRIMARY_METRICS}

    return measure


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def gap(ours, theirs, relative=False):
    return max(abs(ours[name] - theirs[name]) / (theirs[name] if relative else 1) for name in ours)


def forecast_files(folder, history, horizon, count):
    (folder / "model").mkdir()
    (folder / "series.tsf").write_text(made_up_tsf(count, history + 3 * horizon))
    checkpoint = save(folder / "model/model.pt", forecast_cfg(history, horizon, size={}))
    return forecast_study(folder, checkpoint, folder / "series.tsf", history, horizon)


def compare_run(folder, name):
    """Our time includes loading the checkpoint and the data; GenODE's is its loop alone."""
    options = {"task": "molecule_3d_set1", "prefix": "", "rollout_steps": 16, "stride": 100}
    row = {"nfe": NFE}
    if name == "molecule":
        family, members, batch, symbols = molecules, 16, 4, "CCCCCCHHHHHH"
        trajectories = made_up_trajectories(4, 32, len(symbols))
        stats = molecule_examples(trajectories, symbols, 16)[2]
        (folder / "model").mkdir()
        checkpoint = save(folder / "model/model.pt", molecule_cfg(len(symbols), 16, size={}), molecule_stats=stats)
        data = write_processed(folder / "processed", trajectories, symbols)
        theirs = their_molecules(checkpoint, data, 16, 100)
        row["molecule_feature_map"] = feature_map(np.float32(stats["reference_coords"]))
    else:
        family, members, (*sizes, batch) = forecasts, 5, FORECASTS[name]
        entry, data = forecast_files(folder, *sizes).entry, folder / "data/monash/weather_daily/source"
        theirs = their_forecasts(entry["checkpoint"], entry["dataset_root"])
    grid = time_grid("late_p_2", NFE)
    options |= {"solver": "euler", "steps": NFE, "time_grid": grid, "ensemble": members}
    assets = {
        role: MountedAsset(folder=str(path), digest="") for role, path in [("model", folder / "model"), ("data", data)]
    }
    settings = {"options": options, "samples": None, "seed": 0, "batch_size": batch}
    stage = Stage(Request(entry="", settings=settings, assets=assets), folder, io.StringIO(), {})

    replay, gaps = family.load(stage, {"main": options}), []
    case = {"backbone": "main", "example_idx": 1}
    case["target_sha256"] = tensor_digest(replay._problems["main"].window(1).target)
    for solver in ("euler", "heun", "midpoint_rk2", "dpmpp2m"):
        short = time_grid("late_p_2", 4, solver)
        fields = {"row": row | {"solver": solver, "nfe": 4}, "seeds": [2**59, 2**59 + 1], "grids": [short] * 2}
        found = replay(Measurement(label="", folder="", case=case, **fields)).metrics
        gaps.append(gap(found, theirs(1, 2**59, 2, solver, short)))

    samples, our_seconds = timed(lambda: family.run(stage)["samples"])
    torch.backends.mha.set_fastpath_enabled(True)
    expected, their_seconds = timed(
        lambda: [theirs(i, s["seed"], members, "euler", grid) for i, s in enumerate(samples)]
    )
    worst = max(gap(sample["values"], one, relative=True) for sample, one in zip(samples, expected, strict=True))
    print(f"{name}: replay differs by {max(gaps):.1g} over four solvers, and run by {worst:.1g} (relative)")
    ratio = their_seconds / our_seconds
    print(f"{len(samples)} examples: GenODE {their_seconds:.1f} s, run {our_seconds:.1f} s, {ratio:.1f}x")


def their_report(folder):
    """The sampling of a report, without GenODE's checks of frozen weights and contexts."""
    entry = json.loads((folder / "runtime.json").read_text())["backbones"]["main"]
    measure = their_forecasts(entry["checkpoint"], entry["dataset_root"])
    rows = json.loads((folder / "collected/report/late_p_2/measurements.json").read_text())
    gaps = [
        gap(row["metrics"], measure(int(row["context_id"][8:]), row["seed"], 5, row["solver"], row["time_grid"]))
        for row in rows
    ]
    print(f"report: {len(rows)} rows differ by {max(gaps):.1g}")


def compare_report(folder):
    """Whole processes, from their start."""
    forecast_files(folder, 120, 30, 50).planned(0, 50, members=5).write()
    cli, local = Command(folder), ["--backend", "local", "--device", "cpu"]
    cli("collect", "collect.json", "--plan", "plan.json", "--again", *local)
    _, ours = timed(lambda: cli("measure", "collected/measure.json", "--clock", "late_p_2", *local))
    _, theirs = timed(lambda: subprocess.run([sys.executable, __file__, "their-report", folder], check=True))
    print(f"100 anchors: GenODE {theirs:.1f} s, measure {ours:.1f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "their-report":
            their_report(Path(sys.argv[2]))
        elif sys.argv[1] == "report":
            compare_report(Path(scratch))
        else:
            compare_run(Path(scratch), sys.argv[1])

"""Small OTFlow checkpoints in GenODE's format. As a script: `sequence_models.py TSF XYZ FOLDER` trains on real data."""

import sys
from pathlib import Path

import numpy as np
import torch

from tasks.sequences.forecast_windows import forecast_window
from tasks.sequences.molecule_windows import aligned, atom_constants, frame_features
from tasks.sequences.otflow import Config, OTFlow
from tasks.sequences.trajectories import read_xyz
from tasks.sequences.tsf import Series, read_tsf
from tests.genode.study import HISTORY, HORIZON, MOLECULE_HISTORY, numbered, water_molecules

SMALL = {"hidden_dim": 32, "ctx_layers": 1, "fu_net_layers": 1, "ctx_pool_scales": (2, 5)}


def forecast_cfg(history=HISTORY, horizon=HORIZON, size=SMALL):
    model = {"ctx_encoder": "hybrid", "use_time_features": True, "rollout_mode": "non_ar", "future_block_len": horizon}
    return {"data": {"levels": 1, "token_dim": 1, "history_len": history}, "model": model | size}


def molecule_cfg(atoms=3, history=MOLECULE_HISTORY, size=SMALL):
    data = {"levels": atoms, "token_dim": 3, "history_len": history, "context_feature_dim": 11 * atoms}
    return {"data": data, "model": {"ctx_encoder": "hybrid"} | size}


def untrained(cfg):
    torch.manual_seed(0)
    return OTFlow(Config(**cfg["data"], **cfg["model"]))


def save(path, cfg, network=None, **extras):
    torch.save({"cfg": cfg, "model_state": (network or untrained(cfg)).state_dict(), **extras}, path)
    return path


def trained(cfg, histories, targets, steps):
    """Rectified flow, from noise at 0 to data at 1."""
    network, histories, targets = untrained(cfg), torch.tensor(histories), torch.tensor(targets).flatten(1)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        batch = torch.randint(len(targets), (48,))
        data, noise, u = targets[batch], torch.randn_like(targets[batch]), torch.rand(48, 1)
        velocity = network(noise + u * (data - noise), u, network.encode(histories[batch]))
        optimiser.zero_grad()
        (velocity - (data - noise)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network


def molecule_examples(trajectories, symbols, history):
    """Standardised features and displacements, and the statistics behind them."""
    reference = trajectories[0][0]
    spans = [frames[t - history : t + 1] for frames in trajectories for t in range(history, len(frames))]
    windows = np.stack([aligned(span, history, reference) for span in spans])
    features = frame_features(windows[:, :-1], atom_constants(symbols))
    moves = (windows[:, -1] - windows[:, -2]).reshape(len(windows), -1)
    stats, standardised = {"reference_coords": reference.tolist()}, []
    for name, values in {"context": features, "target": moves}.items():
        flat = values.reshape(-1, values.shape[-1])
        mean, deviation = flat.mean(0), np.where(flat.std(0) > 1e-4, flat.std(0), 1)
        stats |= {f"{name}_mean": mean.tolist(), f"{name}_std": deviation.tolist()}
        standardised.append((values - mean) / deviation)
    return *standardised, stats


def main(tsf, xyz, folder):
    torch.set_num_threads(1)
    # Every training window ends before the validation window starts.
    windows = [
        forecast_window(Series(series.id, series.values[:-cut]), HISTORY, HORIZON, "gap_elapsed", 52)
        for series in read_tsf(tsf.name, numbered(tsf.read_text(errors="replace")))[1]
        for cut in range(HORIZON, 80, 2)
    ]
    examples = np.stack([window.history for window in windows]), np.stack([window.target for window in windows])
    save(folder / "untrained.pt", forecast_cfg())
    save(folder / "forecast.pt", forecast_cfg(), trained(forecast_cfg(), *examples, steps=350))
    waters = water_molecules(read_xyz(xyz.name, numbered(xyz.read_text())).frames)
    *examples, stats = molecule_examples(waters[:80], "OHH", MOLECULE_HISTORY)
    save(folder / "molecule.pt", molecule_cfg(), trained(molecule_cfg(), *examples, steps=150), molecule_stats=stats)
    np.save(folder / "reference.npy", np.float32(stats["reference_coords"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

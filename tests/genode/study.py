"""The files that a GenODE user holds: data, runtime, plan, templates, cases and configs."""

import json
import shutil

import numpy as np

from runner.contract.measurements import tensor_digest
from runner.digests import digest_file, digest_json
from tasks.sequences.forecast_windows import forecast_window
from tasks.sequences.molecule_windows import aligned, feature_map
from tasks.sequences.tsf import read_tsf

HISTORY, HORIZON = 52, 8
MOLECULE_HISTORY, ROLLOUT = 4, 3


def numbered(text):
    return enumerate(map(str.strip, text.split("\n")), 1)


def water_molecules(box):
    """A box's frames as one trajectory for each molecule."""
    return box.reshape(len(box), -1, 3, 3).swapaxes(0, 1)


def made_up_tsf(count=8, length=80):
    values = np.random.default_rng(0).normal(10, 2, (count, length)).round(2)
    lines = [f"T{index}:{','.join(map(str, series))}" for index, series in enumerate(values)]
    return "\n".join(["@attribute series_name string", "@frequency daily", "@data", *lines, ""])


def made_up_trajectories(count=8, frames=12, atoms=3):
    draw = np.random.default_rng(0).normal
    return np.float32(draw(size=(atoms, 3)) + draw(0, 0.05, (count, frames, atoms, 3)).cumsum(1))


def xyz_text(frames, symbols="OHH"):
    lines = ([len(symbols), "", *(f"{s} {x} {y} {z}" for s, (x, y, z) in zip(symbols, f, strict=True))] for f in frames)
    return "".join(f"{line}\n" for frame in lines for line in frame)


def write_processed(folder, trajectories, symbols="OHH", held_out=0):
    """The validation split is the trajectories from `held_out` on."""
    count, frames = trajectories.shape[:2]
    ids, masks = np.repeat(np.arange(count), frames), ("duplicate", "transition", "discontinuity")
    folder.mkdir(exist_ok=True)
    np.savez(
        folder / "molecule_3d_dataset.npz",
        coords=np.concatenate(trajectories),
        atom_symbols=np.array(list(symbols)),
        segment_ends=frames * np.arange(1, count + 1),
        trajectory_ids=ids,
        iso_ids=ids,
        frame_rmsd=np.zeros(len(ids)),
        **{f"{name}_step_mask": np.zeros(len(ids), bool) for name in masks},
    )
    splits = {"train": list(range(held_out)), "val": list(range(held_out, count)), "test": []}
    metadata = {"dataset_key": "molecule_3d_set1", "stratum": "water", "split_trajectory_ids": splits}
    (folder / "molecule_3d_metadata.json").write_text(json.dumps(metadata))
    return folder


class Study:
    """Each file is an attribute, which a test may change before `write`. The contexts are zeros, not the model's."""

    def __init__(self, folder, task, checkpoint, entry, targets, template):
        self.folder, self.task, self._targets, self._template = folder, task, targets, template
        entry |= {"checkpoint": str(checkpoint), "checkpoint_sha256": digest_file(checkpoint), "backbone_id": "small"}
        self.entry, self.runtime = entry, {"task": task, "device": "cpu", "backbones": {"main": entry}}

    def planned(self, train=3, validation=3, settings=(("euler", 4),), members=3, repeats=2):
        from runner.clocks import load_clock
        from runner.clocks.density import density_identity

        self.requests, self.templates, self.cases = [], {}, {}
        for (solver, nfe), index, repeat in (
            (setting, index, repeat)
            for setting in settings
            for index in range(train + validation)
            for repeat in range(repeats)
        ):
            first = int(digest_json([0, repeat, f"context-{index}"])[:15], 16)
            seeds = list(range(first, first + members))
            for name in ("uniform", ("late_p_2", "late_p_3_reversed", "ays_sd15_native")[index % 3]):
                clock = load_clock(name, nfe, solver)
                request = {"task": self.task, "backbone": "small", "solver": solver, "nfe": nfe, "schedule_key": name}
                request |= {"context_id": f"context-{index}", "split": "train" if index < train else "validation"}
                request |= {"seed": first, "collection_seed": repeat, "collection_repeat": repeat}
                request |= {"sample_seeds": seeds, "sample_count": members}
                request |= clock | {"density_identity": density_identity(clock["density_mass"])}
                key, reference = digest_json(request), {"reference_id": f"target-{index}"}
                self.requests.append(request | {"request_id": key})
                self.templates[key] = (
                    reference | {"measurement_protocol": "test", "ensemble_size": members} | self._template
                )
                self.cases[key] = reference | {
                    "backbone": "main",
                    "example_idx": index,
                    "target_sha256": self._targets[index],
                }
                self.cases[key] |= {"collection_batch_size": 1, "sample_seed_values": seeds}
        self.contexts = {f"context-{index}": [0.0] for index in range(train + validation)}
        return self

    def write(self):
        """Returns the collector's config, which is also in collect.json, beside plan.json."""
        plan = {"protocol": "complete-solve-collection", "requests": self.requests, "state": "planned"}
        config = {name: str(self.folder / f"{name}.json") for name in ("runtime", "templates", "cases")}
        config |= {"contexts": str(self.folder / "contexts.npz"), "output": str(self.folder / "collected")}
        files = {"runtime": self.runtime, "templates": self.templates, "cases": self.cases, "collect": config}
        for name, content in (files | {"plan": plan | {"plan_sha256": digest_json(plan)}}).items():
            (self.folder / f"{name}.json").write_text(json.dumps(content))
        np.savez(config["contexts"], context_ids=list(self.contexts), embeddings=list(self.contexts.values()))
        return config


def forecast_study(folder, checkpoint, tsf, history=HISTORY, horizon=HORIZON):
    (source := folder / "data/monash/weather_daily/source").mkdir(parents=True)
    shutil.copy(tsf, source)
    frequency, series = read_tsf(tsf.name, numbered(tsf.read_text(errors="replace")))
    manifest = {"dataset_key": "weather_daily", "frequency": frequency, "official_horizon": horizon}
    manifest |= {"context_length": history, "n_series": len(series), "min_series_length": 0, "max_series_length": 0}
    (source.parent / "manifest.json").write_text(json.dumps(manifest))
    targets = [tensor_digest(forecast_window(one, history, horizon, "none", 1).target) for one in series]
    entry = {"dataset_root": str(folder / "data"), "time_feature_mode": "gap_elapsed"}
    return Study(folder, "weather_daily", checkpoint, entry, targets, {})


def molecule_study(folder, checkpoint, trajectories, reference, held_out=0):
    """Each trajectory gives one example."""
    spans = trajectories[held_out:, : MOLECULE_HISTORY + ROLLOUT]
    targets = [tensor_digest(aligned(span, MOLECULE_HISTORY, reference)[MOLECULE_HISTORY:]) for span in spans]
    entry = {"processed_dir": str(write_processed(folder / "processed", trajectories, held_out=held_out))}
    entry |= {"stratum": "Water", "rollout_steps": ROLLOUT, "stride_eval": 100}
    return Study(
        folder, "molecule_3d_set1", checkpoint, entry, targets, {"molecule_feature_map": feature_map(reference)}
    )

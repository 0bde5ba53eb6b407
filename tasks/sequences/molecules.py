"""Molecule rollouts: a solve gives one frame's displacement, and that frame joins the history."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from runner.contract.errors import InputError, IntegrityError
from tasks.sequences import Floats, Window
from tasks.sequences.batched import evaluate
from tasks.sequences.metrics import molecule_metrics
from tasks.sequences.molecule_windows import Statistics, aligned, atom_constants, feature_map, frame_features, step_seed
from tasks.sequences.problem import Problem, Sampler
from tasks.sequences.replay import Replay
from tasks.sequences.trajectories import read_trajectories


@dataclass(frozen=True)
class MoleculeWindow(Window):
    observed: Floats


class Molecules(Problem[MoleculeWindow]):
    def read(self) -> None:
        backbone, options = self.backbone, self.options
        seen, self._steps = backbone.history_len, options["rollout_steps"]
        trajectories = read_trajectories(self.data, {"dataset_key": options["task"], "stratum": options.get("stratum")})
        self._starts = [
            (trajectory, start)
            for trajectory in trajectories
            for start in range(seen, len(trajectory.frames) - self._steps + 1, options["stride"])
        ]
        if not self._starts:
            raise InputError(
                f"No trajectory has the {seen + self._steps} frames of history_len and rollout_steps together.",
                "Give longer trajectories, or fewer rollout steps.",
            )
        self._constants = atom_constants(trajectories[0].symbols)
        self._statistics = Statistics.checked(backbone.molecule_stats, atoms := len(self._constants))
        if seen < 2 or backbone.state_dim != 3 * atoms * backbone.horizon:
            raise InputError(
                f"The model has a history_len of {seen} and a state_dim of {backbone.state_dim}.",
                f"It must see at least two frames, and predict 3 values for each of the {atoms} atoms.",
            )
        self.count, self.resolved = len(self._starts), {"history": seen}
        if short := sum(len(trajectory.frames) < seen + self._steps for trajectory in trajectories):
            self.warnings.append(f"{short:,} trajectories are shorter than history and rollout, and were left out.")

    def window(self, index: int) -> MoleculeWindow:
        (trajectory, start), seen = self._starts[index], self.backbone.history_len
        frames = aligned(trajectory.frames[start - seen : start + self._steps], seen, self._statistics.reference_coords)
        observed, target = frames[:seen], frames[seen:]
        return MoleculeWindow(f"{trajectory.id}:{start}", trajectory.id, self._features(observed), target, observed)

    def _features(self, frames: Floats) -> Floats:
        return (frame_features(frames, self._constants) - self._statistics.context_mean) / self._statistics.context_std

    def generate(self, windows: list[MoleculeWindow], seeds: list[list[int]], sample: Sampler) -> Floats:
        statistics, seen, members = self._statistics, self.backbone.history_len, len(seeds[0])
        paths = np.empty((len(windows) * members, seen + self._steps, len(self._constants), 3), np.float32)
        paths[:, :seen] = np.repeat([window.observed for window in windows], members, axis=0)
        for step in range(self._steps):
            # A window's members share a history until their first frame.
            sharing = 1 if step else members
            step_seeds = np.reshape([step_seed(seed, step) for own in seeds for seed in own], (-1, sharing))
            states = sample(self._features(paths[::sharing, step : step + seen]), step_seeds.tolist())
            first_frames = states.reshape(len(paths), self.backbone.horizon, -1)[:, 0]
            moves = first_frames * statistics.target_std + statistics.target_mean
            paths[:, seen + step] = paths[:, seen + step - 1] + moves.reshape(len(paths), -1, 3)
        return paths[:, seen:].reshape(len(windows), members, self._steps, -1, 3)

    def score(self, window: MoleculeWindow, ensemble: Floats) -> dict[str, float]:
        return molecule_metrics(ensemble, window.target, window.observed)

    @cached_property
    def _feature_map(self) -> dict[str, Any]:
        return feature_map(self._statistics.reference_coords)

    def check_row(self, row: dict[str, Any]) -> None:
        if row["molecule_feature_map"] != self._feature_map:
            raise IntegrityError(
                f"molecule_feature_map is not that of the model's reference_coords, {self._feature_map}.",
                "Give the checkpoint that the rows were made for.",
            )


run = partial(evaluate, Molecules)
load = partial(Replay, Molecules)

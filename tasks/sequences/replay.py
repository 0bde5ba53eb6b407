"""The runtime of `collect` and `measure`: one member at a time, as GenODE solves, so that the rounding is its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import Measurement, Outcome, naming, tensor_digest
from tasks.sequences import Floats
from tasks.sequences.problem import Problem, draw_noise, solve
from tasks.stage import Stage


class Replay:
    def __init__(self, family: type[Problem[Any]], stage: Stage, backbones: dict[str, Any]) -> None:
        self._problems = {}
        for name, options in backbones.items():
            with naming(f"backbones.{name}"):
                self._problems[name] = family(stage, options, options["prefix"])
        self.models = {name: problem.backbone.model for name, problem in self._problems.items()}

    def __call__(self, measurement: Measurement) -> Outcome:
        case, row = measurement.case, measurement.row
        problem = self._problems[case["backbone"]]
        backbone = problem.backbone
        if case["example_idx"] >= problem.count:
            raise InputError(
                f"The case's example_idx is {case['example_idx']}, and the data has {problem.count} examples.",
                "Give the data and settings that the cases were made from.",
            )
        window = problem.window(case["example_idx"])
        if (digest := tensor_digest(window.target)) != case["target_sha256"]:
            raise IntegrityError(
                f"The case's target_sha256 is {case['target_sha256']}, and the data gives {digest}.",
                "Give the data and checkpoint that the cases were made from.",
            )
        problem.check_row(row)

        def sample(histories: Floats, seeds: Sequence[Sequence[int]]) -> Floats:
            fields = [backbone.field(problem.on_device(history[None]), 1) for history in histories]
            members = [(field, seed) for field, own in zip(fields, seeds, strict=True) for seed in own]
            if len(members) != len(measurement.grids):
                raise IntegrityError(
                    f"ensemble_size is {len(members)}, and there are {len(measurement.grids)} clocks.",
                    "Each member needs one clock.",
                )
            states = [
                solve(field, draw_noise(seed, backbone.state_dim, backbone.device), grid, row["solver"], row["nfe"])
                for (field, seed), grid in zip(members, measurement.grids, strict=True)
            ]
            return np.concatenate(states).reshape(len(histories), -1, backbone.state_dim)

        [metrics] = problem.measure([window], [measurement.seeds], sample)
        context = backbone.context(problem.on_device(window.history[None])).flatten()
        if not len(context) or not context.isfinite().all():
            raise IntegrityError("The model's context is empty, or not finite.", "Check the model.")
        return Outcome(metrics=metrics, context=context.tolist())

"""Frozen BézierFlow on CIFAR-10: RectifiedFlow's network under a learned transform."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.device import open_device
from tasks.generators import Batch
from tasks.generators.reflow import load_reflow
from tasks.sampling.bezier import Transform, solve_bezier
from tasks.sampling.tensors import draw_noise, noise_sources, signed_to_batch
from tasks.stage import Stage
from tasks.weights import SUFFIXES, loading, read_tensors


class BezierFlow:
    shape = (3, 32, 32)

    def __init__(self, stage: Stage, device: torch.device, nfe: int | None, nfe_field: str) -> None:
        with loading("transform"):
            self.transform = Transform(read_tensors(stage.asset_file("transform", *SUFFIXES), "transform")).to(device)
        if nfe not in (None, own := self.transform.nfe):
            raise InputError(f"{nfe_field} is {nfe}, and the transform was trained for {own}.", "Make them agree.")
        self.network = load_reflow(stage, device)
        self._steps = lru_cache(maxsize=64)(self.transform.steps)

    def sample(self, noise: torch.Tensor, grid: Sequence[float], nfe: int) -> torch.Tensor:
        def network(state: torch.Tensor, time: float) -> torch.Tensor:
            return self.network["module"](state, state.new_full((len(state),), time))

        nodes, steps = self._steps(tuple(grid))
        return solve_bezier(network, noise, nodes, steps, nfe)


class BezierGenerator:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        self._device = open_device(stage)
        self._flow = BezierFlow(stage, self._device, settings.options.get("steps"), "--steps")
        self._nfe = self._flow.transform.nfe
        self._grid = settings.options.get("time_grid") or np.linspace(0, 1, self._nfe + 1).tolist()
        self.resolved = {"generator": "bezier", "steps": self._nfe, "clock": self._grid, "solver": "euler"}

    def __call__(self, samples: list[Sample]) -> Batch:
        noise = draw_noise(noise_sources(samples), self._flow.shape, self._device)
        return signed_to_batch(self._flow.sample(noise, self._grid, self._nfe))


load = BezierGenerator

"""The CIFAR-10 and ImageNet-64 flows of sangyun884/rfpp, built by the code in its checkout and solved by Euler."""

import json
from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.device import open_device
from tasks.generators import Batch
from tasks.sampling.solvers import Counted, solve_flow
from tasks.sampling.tensors import draw_noise, noise_sources, signed_to_batch
from tasks.stage import Stage
from tasks.upstream import importing_from
from tasks.weights import SUFFIXES, load_exactly, loading, read_tensors

NETWORKS = {"songunet": "SongUNet", "adm": "DhariwalUNet"}
TIME_EPSILON = 1e-5


class Rfpp:
    """The asset `model` is the checkpoint, and `base` the checkout."""

    def __init__(self, stage: Stage, config_name: str, device: torch.device, epsilon: float = TIME_EPSILON) -> None:
        if "base" not in stage.request.assets:
            raise InputError("The model is not a checkpoint file.", "Give one of rfpp's, such as imagenet-configE.pth.")
        root, self._device, self._epsilon = stage.asset("base"), device, epsilon
        if not (path := root / "configs_unet" / config_name).is_file():
            raise InputError(f"The rfpp checkout has no configs_unet/{config_name}.", "Name one of its configs.")
        with loading("rfpp"), importing_from(root):
            config, module = json.loads(path.read_text()), import_module("network_edm")
            with torch.device("meta"):
                unet = getattr(module, NETWORKS[config["unet_type"]])(**config)
                network = module.EDMPrecondVel(unet, use_fp16=config.get("use_fp16", False))
        load_exactly(network, read_tensors(stage.asset_file("model", *SUFFIXES), "model"), "model")
        self.network = network.to(device).eval().requires_grad_(False)
        self.shape = (config["in_channels"], config["img_resolution"], config["img_resolution"])
        self.classes: int = config["label_dim"]

    def context_table(self) -> torch.Tensor:
        """A row for each class: its embedding. Without classes, one zero."""
        if not self.classes:
            return torch.zeros(1, 1)
        return self.network.model.map_label(torch.eye(self.classes, device=self._device)).cpu()

    def sample(self, noise: torch.Tensor, labels: Sequence[int], grid: Sequence[float], nfe: int) -> torch.Tensor:
        one_hot = None
        if self.classes:
            one_hot = torch.nn.functional.one_hot(torch.tensor(labels), self.classes).to(noise)

        def velocity(state: torch.Tensor, progress: float) -> torch.Tensor:
            # The network's time runs from data to noise.
            time = (1 - state.new_full((len(state),), progress)).clamp(self._epsilon, 1 - self._epsilon)
            return -self.network(state, time, class_labels=one_hot)

        images = solve_flow(field := Counted(velocity), noise, np.array(grid, np.float32).tolist(), "euler")
        field.require(nfe)
        return images


class RfppGenerator:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        options, self._device = settings.options, open_device(stage)
        self._flow, self._steps = Rfpp(stage, options["network"], self._device), options["steps"]
        self._grid = options.get("time_grid") or np.linspace(0, 1, self._steps + 1).tolist()
        self.resolved = {"generator": "rfpp", "steps": self._steps, "clock": self._grid, "solver": "euler"}
        if settings.precision != "exact":
            self._flow.network.to(memory_format=torch.channels_last)

    def __call__(self, samples: list[Sample]) -> Batch:
        flow = self._flow
        labels = [int(sample.pair_id) % flow.classes for sample in samples] if flow.classes else []
        noise = draw_noise(noise_sources(samples), flow.shape, self._device)
        return signed_to_batch(flow.sample(noise, labels, self._grid, self._steps))


load = RfppGenerator

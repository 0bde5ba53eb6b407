"""PixelModel, through the user's own `model.py` and `model.png`."""

import torch

from runner.contract.samples import Sample
from runner.contract.stages import GenerateSettings
from tasks.generators import Batch
from tasks.sampling.tensors import finite_rows
from tasks.stage import Stage
from tasks.users_code import import_file, users_code


class PixelModel:
    def __init__(self, stage: Stage, settings: GenerateSettings) -> None:
        self.resolved = {"generator": "pixelmodel"}
        self._folder = stage.asset("model").absolute()
        self._module = import_file(self._folder / "model.py", "load_model", "forward")
        with users_code(self._folder):
            self._weights = self._module.load_model(str(self._folder / "model.png"))

    def __call__(self, samples: list[Sample]) -> Batch:
        with users_code(self._folder), torch.no_grad():
            images = torch.stack([self._module.forward(self._weights, sample.prompt) for sample in samples])
        # Its protocol truncates where others round.
        pixels = (images * 255).nan_to_num().clamp(0, 255).to(torch.uint8)
        return Batch(list(pixels.numpy()), {"pixels": finite_rows(images).tolist()})


load = PixelModel

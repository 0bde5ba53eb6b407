"""DINOv2's class token, on the whole image stretched to 224 px, as in dgm-eval (Stein et al. 2023)."""

from collections.abc import Sequence

import torch
from transformers import Dinov2Model

from runner.contract.stages import Extraction
from tasks.data.views import Stretched
from tasks.extraction.extractor import Extractor, Item
from tasks.stage import Stage
from tasks.weights import from_pretrained

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dinov2(Extractor):
    view = Stretched(224)

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        asset = spec.assets["model"]
        self._model = from_pretrained(Dinov2Model, stage.asset(asset), asset).to(device)

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        return self._model(self.normalised(items, *IMAGENET)).pooler_output


load = Dinov2

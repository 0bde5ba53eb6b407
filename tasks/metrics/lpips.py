"""LPIPS (Zhang et al. 2018) through the `lpips` package: its heads, and a trunk from an asset."""

import re
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import lpips
import torch

from runner.contract.stages import Extraction
from tasks.extraction.extractor import Extractor, Item
from tasks.metrics.ssim import require_side
from tasks.stage import Stage
from tasks.weights import SUFFIXES, load_exactly, read_tensors

SMALLEST_SIDE = {"alex": 31, "vgg": 16}


def without_weights(net: str) -> torch.nn.Module:
    with torch.device("meta"):
        return lpips.LPIPS(net=net, pretrained=False, pnet_rand=True, verbose=False)


class Lpips(Extractor):
    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        self._net, asset = spec.options["net"], spec.assets["trunk"]
        self.batch_bytes = (8 if self._net == "vgg" else 64) << 20
        model = without_weights(self._net)
        # The package cuts torchvision's `features` into slices, and keeps each layer's number.
        name_of = {re.sub(r"slice\d", "features", key): key for key in model.net.state_dict()}
        trunk = read_tensors(stage.asset_file(asset, *SUFFIXES), asset)
        load_exactly(model.net, {name_of.get(k, k): v for k, v in trunk.items() if k.startswith("features.")}, asset)
        heads = read_tensors(Path(lpips.__file__).parent / "weights" / "v0.1" / f"{self._net}.pth", "lpips")
        load_exactly(model.lins, {key.removeprefix("lin"): head for key, head in heads.items()}, "lpips")
        model.scaling_layer = lpips.ScalingLayer()
        self._model = model.to(device, memory_format=torch.channels_last)

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        require_side(items, SMALLEST_SIDE[self._net], "LPIPS")
        is_torchmetrics = self.spec.options.get("normalisation") == "torchmetrics"
        with patch.object(lpips, "normalize_tensor", _as_torchmetrics if is_torchmetrics else lpips.normalize_tensor):
            return self.by_size(items, lambda first, second: self._model(first / 127.5 - 1, second / 127.5 - 1))


def _as_torchmetrics(features: torch.Tensor) -> torch.Tensor:
    """Its epsilon is under the root."""
    return features / (1e-8 + features.float().square().sum(1, keepdim=True)).sqrt()


load = Lpips

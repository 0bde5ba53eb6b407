"""RectifiedFlow's CIFAR-10 network with its averaged weights, built by the code in its checkout."""

import json
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import yaml  # type: ignore[import-untyped]

from runner.contract.errors import IntegrityError
from tasks.stage import Stage
from tasks.upstream import importing_from, unpickle
from tasks.weights import SUFFIXES, load_exactly, loading

CONFIG = "configs/reflow/cifar10_rf_gaussian_ddpmpp.yml"
# GenODE's pin of the published reflow_1.pth, which only a full unpickling can read.
PUBLISHED_DIGEST = "27d1463f573556765d380b1983664d24e00a194853e0778f5af18fcdf34500de"


def load_reflow(stage: Stage, device: torch.device) -> torch.nn.ModuleDict:
    """The network is the entry `module`, as under DataParallel, whose keys checkpoints and fingerprints have."""
    with loading("bezierflow"):
        table = yaml.safe_load((stage.asset("bezierflow") / CONFIG).read_text())
        config = json.loads(json.dumps(table), object_hook=lambda fields: SimpleNamespace(**fields))
        if config.model.fir:
            raise IntegrityError(f"{CONFIG} turns on model.fir, which needs CUDA operators.", "Restore the config.")
    with loading("rectified-flow"), importing_from(stage.asset("reflow") / "ImageGeneration"):
        # Importing `op` would compile those operators.
        sys.modules["op"] = SimpleNamespace(upfirdn2d=None)  # type: ignore[assignment]
        try:
            wrapped = torch.nn.ModuleDict({"module": import_module("models.ncsnpp").NCSNpp(config)})
        finally:
            del sys.modules["op"]
    with loading("model"):
        checkpoint = _read_checkpoint(stage)
        load_exactly(wrapped, checkpoint["model"], "model")
        _take_averages(wrapped, checkpoint["ema"]["shadow_params"])
    return wrapped.to(device).eval().requires_grad_(False)


def _read_checkpoint(stage: Stage) -> Any:
    path = stage.asset_file("model", *SUFFIXES)
    if stage.request.assets["model"].digest == PUBLISHED_DIGEST:
        return unpickle(path, PUBLISHED_DIGEST, lambda file: torch.load(file, map_location="cpu", weights_only=False))
    return torch.load(path, map_location="cpu", weights_only=True)


def _take_averages(network: torch.nn.Module, averages: list[torch.Tensor]) -> None:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if [p.shape for p in trained] != [a.shape for a in averages] or not all(a.isfinite().all() for a in averages):
        raise IntegrityError(
            f"The checkpoint's ema.shadow_params are not {len(trained)} finite tensors in its parameters' shapes.",
            "Give a whole RectifiedFlow checkpoint, such as reflow_1.pth.",
        )
    for parameter, average in zip(trained, averages, strict=True):
        parameter.data = average.to(parameter.dtype)

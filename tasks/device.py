"""The torch device that the host chose. It is never replaced by another in silence."""

from typing import Any

import torch

from runner.contract.errors import ResourceError
from tasks.stage import Stage


def open_device(stage: Stage) -> torch.device:
    kind = stage.request.device
    if kind != "cpu" and not getattr(torch, kind).is_available():
        raise ResourceError(
            f"The machine has a GPU, but torch {torch.__version__} in the stage cannot use it.",
            "For containers, install the NVIDIA Container Toolkit. Check --torch-backend, or pass --device cpu.",
        )
    torch.set_grad_enabled(False)
    # float32 means float32, and the choice of kernels must not depend on timing.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    return torch.device(kind)


def run(stage: Stage) -> dict[str, Any]:
    """As a stage of its own, for `runner doctor`: does a computation on the device work?"""
    device = open_device(stage)
    if torch.ones(2, device=device).sum().item() != 2:
        raise ResourceError("The device computes wrongly.", "Check the driver.")
    return {"device": torch.cuda.get_device_name() if device.type == "cuda" else device.type}

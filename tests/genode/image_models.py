"""Random weights for the image runtimes, in their published layouts, and facts.json with what a study must declare.

`python image_models.py CHECKOUTS FOLDER`, in the scorer environment. The checkouts may be the real ones.
"""

import json
import pickle
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import yaml

from runner.contract.measurements import tensor_digest
from tasks.frozen import module_fingerprint
from tasks.generators.reflow import CONFIG
from tasks.upstream import importing_from
from tests.genode.image_study import NATIVE, SEEDS, UPSTREAM


def randomised(network):
    """The real networks start with zeros in their last layers, which would hide all the others."""
    for parameter in network.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
    return network


def native(checkouts, folder, task):
    _, file, config_name = NATIVE[task]
    config = json.loads((checkouts / "rfpp/configs_unet" / config_name).read_text())
    with importing_from(checkouts / "rfpp"):
        module = import_module("network_edm")
        unet = randomised((module.SongUNet if task == "cifar10" else module.DhariwalUNet)(**config))
        torch.save(module.EDMPrecondVel(unet, use_fp16=False).state_dict(), folder / file)
    return tensor_digest(torch.zeros(1, 1) if task == "cifar10" else unet.map_label.weight.T)


def reflow(checkouts, folder):
    table = yaml.safe_load((checkouts / "bezierflow" / CONFIG).read_text())
    config = SimpleNamespace(**{name: SimpleNamespace(**fields) for name, fields in table.items()})
    with importing_from(checkouts / "rectified-flow/ImageGeneration"), patch.dict(sys.modules, op=Mock()):
        network = torch.nn.DataParallel(import_module("models.ncsnpp").NCSNpp(config))
    raw = {key: value.clone() for key, value in network.state_dict().items()}
    averages = [parameter.data for parameter in randomised(network).parameters() if parameter.requires_grad]
    torch.save({"model": raw, "ema": {"shadow_params": averages}, "step": 1}, folder / "reflow_1.pth")
    return module_fingerprint(network)


def transform_state():
    torch.manual_seed(1)
    first = torch.linspace(1e-4, 0.9999, 5)
    second = first + torch.tensor([0, 0.03, -0.09, 0.05, 0])
    curves = {"alpha_ctrl": torch.randn(32) / 2, "sigma_ctrl": torch.randn(32) / 2}
    return {"grid1": first, "grid2": second, "scheduler_params": curves}


def make(checkouts, folder):
    torch.manual_seed(0)
    with importing_from(UPSTREAM):
        detector = import_module("torch_utils.detector").Detector()
        (folder / "inception-2015-12-05.pkl").write_bytes(pickle.dumps(detector))
    facts = {task: native(checkouts, folder, task) for task in NATIVE} | {"ema": reflow(checkouts, folder)}
    torch.save(state := transform_state(), folder / "transform.pt")
    torch.save({"best_t_steps": torch.cat([state.pop("grid1"), state.pop("grid2")])} | state, folder / "best.pt")
    noises = (torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in SEEDS)
    (folder / "facts.json").write_text(json.dumps(facts | {"torch_noise": list(map(tensor_digest, noises))}))


if __name__ == "__main__":
    import lpips

    make(*map(Path, sys.argv[1:]))
    # The package's trained heads on a random trunk.
    torch.save(lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False).state_dict(), Path(sys.argv[2], "lpips.pth"))

"""A faster Inception, derived from pytorch-fid's by tracing it, so the architecture is written only there.

Batch norms fold into the convolutions, each ReLU fuses with its convolution, and an average pool
moves behind the 1×1 convolution that follows it, where there are far fewer channels. The derived
program is cached: running it needs no torchvision, whose import takes as long as torch's.
"""

import io
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

from tasks.stage import Stage
from tasks.weights import SUFFIXES, Tensors, load_exactly, read_tensors

GROUP = "networks"

# A step has `name`, `op`, `inputs` (earlier names) and the op's own arguments.
Step = dict[str, Any]


def load_program(stage: Stage, asset: str) -> list[Step]:
    name = f"inception-{stage.request.assets[asset].digest[:32]}"
    if kept := stage.cache.load(GROUP, name):
        return list(torch.load(io.BytesIO(kept), weights_only=True))
    program = derive(stock_network(read_tensors(stage.asset_file(asset, *SUFFIXES), asset), asset))
    torch.save(program, saved := io.BytesIO())
    stage.cache.save(GROUP, name, saved.getvalue())
    return program


def stock_network(tensors: Tensors, asset: str) -> torch.nn.Module:
    """pytorch-fid's network, with our weights where it would download its own."""
    from pytorch_fid import inception

    with (
        torch.device("meta"),
        patch.object(inception, "load_state_dict_from_url"),
        patch.object(torch.nn.Module, "load_state_dict"),
    ):
        whole = inception.fid_inception_v3()
    load_exactly(whole, tensors, asset)
    with patch.object(inception, "fid_inception_v3", return_value=whole):
        return inception.InceptionV3(resize_input=False, normalize_input=False).eval()


def derive(network: torch.nn.Module) -> list[Step]:
    from torchvision.models.inception import BasicConv2d

    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
            return isinstance(module, BasicConv2d) or super().is_leaf_module(module, name)

    steps: dict[str, Step] = {}
    for node in Tracer().trace(network).nodes:
        inputs = [source.name for source in node.all_input_nodes]
        module = network.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(module, BasicConv2d):
            step = _folded(module)
            pool = steps[inputs[0]]
            if pool["op"] == "average" and module.conv.kernel_size == (1, 1):
                # The pool leaves padding out of its means, so it commutes with the bias too.
                steps[inputs[0]] = step | {"inputs": pool["inputs"], "relu": False}
                step = pool | {"relu": True}
        elif isinstance(module, torch.nn.MaxPool2d):
            step = {"op": "max", "window": {"kernel_size": module.kernel_size, "stride": module.stride}}
        elif isinstance(module, torch.nn.AdaptiveAvgPool2d):
            step = {"op": "mean"}
        elif node.target is torch.cat:
            step = {"op": "join"}
        elif node.target in (F.avg_pool2d, F.max_pool2d):
            window = dict(zip(("kernel_size", "stride", "padding"), node.args[1:], strict=False)) | dict(node.kwargs)
            step = {"op": "average" if node.target is F.avg_pool2d else "max", "window": window}
        elif node.op == "placeholder":
            step = {"op": "input"}
        elif node.op == "output":
            continue
        else:
            raise NotImplementedError(f"pytorch-fid's network has a new operation: {node.format_node()}")
        steps[node.name] = step | {"inputs": inputs}
    return [step | {"name": name} for name, step in steps.items()]


def _folded(module: Any) -> Step:
    conv, norm = module.conv, module.bn
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    return {
        "op": "conv",
        "weight": (conv.weight.double() * scale.view(-1, 1, 1, 1)).float(),
        "bias": (norm.bias.double() - norm.running_mean.double() * scale).float(),
        "stride": list(conv.stride),
        "padding": list(conv.padding),
        "relu": True,
    }


class Network:
    def __init__(self, program: list[Step], device: torch.device) -> None:
        self._program, self._device = program, device
        self._last_reader = {source: step["name"] for step in program for source in step["inputs"]}
        self._weights: dict[tuple[str, torch.dtype], tuple[Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        values = {self._program[0]["name"]: images.contiguous(memory_format=torch.channels_last)}
        for step in self._program[1:]:
            inputs = [values.pop(n) if self._last_reader[n] == step["name"] else values[n] for n in step["inputs"]]
            values[step["name"]] = self._apply(step, inputs)
        return values[self._program[-1]["name"]]

    def _apply(self, step: Step, inputs: list[Tensor]) -> Tensor:
        match step["op"]:
            case "conv":
                return self._convolve(step, inputs[0])
            case "join":
                return torch.cat(inputs, 1)
            case "max":
                return F.max_pool2d(inputs[0], **step["window"])
            case "average":
                pooled = F.avg_pool2d(inputs[0], **step["window"])
                return pooled.relu_() if step.get("relu") else pooled
            case _:
                return inputs[0].mean((2, 3), dtype=torch.float32)

    def _convolve(self, step: Step, images: Tensor) -> Tensor:
        stride, padding, unit = step["stride"], step["padding"], [1, 1]
        use_onednn = images.is_cpu and images.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        if (key := (step["name"], images.dtype)) not in self._weights:
            weight = step["weight"].to(self._device, images.dtype, memory_format=torch.channels_last)
            if use_onednn:
                weight = torch.ops.mkldnn._reorder_convolution_weight(weight, padding, stride, unit, 1, images.shape)
            self._weights[key] = weight, step["bias"].to(self._device, images.dtype)
        weight, bias = self._weights[key]
        if use_onednn:
            activation = "relu" if step["relu"] else "none"
            return torch.ops.mkldnn._convolution_pointwise(
                images, weight, bias, padding, stride, unit, 1, activation, [], ""
            )
        if images.is_cuda and step["relu"] and images.dtype == torch.float16 and torch.version.cuda:
            return torch.cudnn_convolution_relu(images, weight, bias, stride, padding, unit, 1)
        output = F.conv2d(images, weight, bias, stride, padding)
        return output.relu_() if step["relu"] else output

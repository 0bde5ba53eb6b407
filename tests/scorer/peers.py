"""The other tools, each on the same Inception file."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image


@contextmanager
def downloading(weights):
    """pytorch-fid and clean-fid fetch their weights by URL."""
    import cleanfid.inception_pytorch
    import pytorch_fid.inception

    state = torch.load(weights)
    with (
        patch.object(pytorch_fid.inception, "load_state_dict_from_url", return_value=state),
        patch.object(cleanfid.inception_pytorch, "load_state_dict_from_url", return_value=state),
    ):
        yield


def tensor_of(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None]


class Peer:
    """Runs one image at a time, as these tools must for mixed sizes, and notes the network's input."""

    def __init__(self, protocol, weights):
        import cleanfid.inception_pytorch
        import cleanfid.resize
        import pytorch_fid.inception
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
        from torchmetrics.image.fid import NoTrainInceptionV3

        self.protocol, self.inputs = protocol, []
        path = {"feature_extractor_weights_path": str(weights)}
        with downloading(weights):
            if protocol == "pytorch-fid":
                network = pytorch_fid.inception.InceptionV3()
                self._features = lambda file: network(tensor_of(file) / 255)[0]
            elif protocol == "torch-fidelity":
                network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], **path)
                self._features = lambda file: network(tensor_of(file))[0]
            elif protocol == "torchmetrics":
                network = NoTrainInceptionV3("inception-v3-compat", ["2048"], **path)
                self._features = lambda file: network(tensor_of(file))
            else:
                # Its `clean` mode runs NVIDIA's TorchScript file. Here its own port takes that file's place.
                network = cleanfid.inception_pytorch.InceptionV3(resize_input=False, normalize_input=False)
                resize = cleanfid.resize.build_resizer("clean")
                self._features = lambda file: network(
                    (torch.from_numpy(resize(np.array(Image.open(file).convert("RGB")))).permute(2, 0, 1)[None] - 128)
                    / 128
                )[0]
        first = next(module for module in network.eval().modules() if isinstance(module, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: self.inputs.append(inputs[0].clone()))

    @torch.no_grad()
    def features(self, files):
        return torch.cat([self._features(file).reshape(1, -1) for file in files])

    def fid(self, first, second):
        import cleanfid.fid
        import pytorch_fid.fid_score
        from torch_fidelity import metric_fid
        from torchmetrics.image.fid import _compute_fid

        # FID is the same in any orthonormal basis of the rows, and a 2,048-wide matrix root takes half a minute.
        basis = torch.linalg.qr(torch.cat([first, second]).double().T).Q
        first, second = first.double() @ basis, second.double() @ basis
        if self.protocol == "torch-fidelity":
            statistics = map(metric_fid.fid_features_to_statistics, (first, second))
            return metric_fid.fid_statistics_to_metric(*statistics, False)["frechet_inception_distance"]
        moments = [m for rows in (first.double(), second.double()) for m in (rows.mean(0), rows.T.cov())]
        if self.protocol == "torchmetrics":
            return _compute_fid(*moments).item()
        distance = (
            cleanfid.fid.frechet_distance
            if self.protocol == "clean"
            else pytorch_fid.fid_score.calculate_frechet_distance
        )
        return distance(*(moment.numpy() for moment in moments))

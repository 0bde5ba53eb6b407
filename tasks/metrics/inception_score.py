"""The Inception Score (Salimans et al. 2016) on logits without their bias, split as torch-fidelity does."""

import numpy as np
import torch

from runner.contract.stages import Measured
from tasks.metrics import Evidence
from tasks.weights import SUFFIXES, read_tensors


def measure(evidence: Evidence) -> Measured:
    features, stage, asset = evidence.generated[0], evidence.stage, evidence.assets["weights"]
    classifier = stage.keep("classifier", lambda: read_tensors(stage.asset_file(asset, *SUFFIXES), asset)["fc.weight"])
    logits = features.tensor() @ classifier.to(features.device, features.tensor().dtype).T
    chunked = evidence.options.get("chunked", False)
    scores = split_scores(logits, evidence.options["splits"], evidence.options["seed"], chunked=chunked)
    return Measured(value=scores.mean().item(), details={"std": scores.std(correction=int(chunked)).item()})


def split_scores(logits: torch.Tensor, splits: int, seed: int, *, chunked: bool = False) -> torch.Tensor:
    """Shuffled first: a set sorted by class would otherwise score near 1.

    `chunked` cuts as torchmetrics does, into equal parts and a shorter last one.
    """
    order = np.random.RandomState(seed).permutation(len(logits))
    count, scores = len(order), []
    starts = range(0, count, -(-count // splits)) if chunked else [split * count // splits for split in range(splits)]
    for members in np.split(order, starts[1:]):
        part = logits[members].double()
        log_conditional = part.log_softmax(1)
        log_marginal = log_conditional.logsumexp(0) - np.log(len(part))
        scores.append((log_conditional.exp() * (log_conditional - log_marginal)).sum(1).mean().exp())
    return torch.stack(scores)

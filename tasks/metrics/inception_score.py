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
    scores = split_scores(logits, evidence.options["splits"], evidence.options["seed"])
    return Measured(value=scores.mean().item(), details={"std": scores.std(correction=0).item()})


def split_scores(logits: torch.Tensor, splits: int, seed: int) -> torch.Tensor:
    """Shuffled first: a set sorted by class would otherwise score near 1."""
    order = np.random.RandomState(seed).permutation(len(logits))
    scores = []
    for split in range(splits):
        part = logits[order[split * len(order) // splits : (split + 1) * len(order) // splits]].double()
        log_conditional = part.log_softmax(1)
        log_marginal = log_conditional.logsumexp(0) - np.log(len(part))
        scores.append((log_conditional.exp() * (log_conditional - log_marginal)).sum(1).mean().exp())
    return torch.stack(scores)

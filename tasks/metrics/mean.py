"""The mean of a per-sample score."""

from runner.contract.stages import Measured
from tasks.metrics import Evidence


def measure(evidence: Evidence) -> Measured:
    scores = evidence.generated[0].tensor()[:, 0].double()
    return Measured(value=scores.mean().item(), per_sample=scores.tolist())

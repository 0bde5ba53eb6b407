"""Seeded pairs of runs on simulated features, by the real arithmetic. It runs in the scorer's environment."""

import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tasks.metrics import Evidence, Features, frechet, kid, mean

CPU = torch.device("cpu")
MODULES = {"mean": mean, "kid": kid, "fid": frechet}


@dataclass(frozen=True)
class Setting:
    metric: str
    samples: int
    trials: int
    dimensions: int = 16
    # How alike a sample is in the two runs: 0 for other seeds.
    correlation: float = 0.0
    # Samples that share a prompt or place, and half of their variance.
    group_size: int = 1
    reference: int = 300
    subset_size: int = 1000
    unlike: bool = False


def measured(setting, rows, reference):
    options = {"subsets": 20, "subset_size": setting.subset_size, "seed": 2020}
    result = MODULES[setting.metric].measure(Evidence([Features(rows, CPU)], reference, options, True, None, {}))
    return result.model_dump() | {"per_sample": np.array(result.per_sample, np.float32)}


def scales(dimensions):
    """Features of falling variance, as a network's are."""
    return np.arange(1, dimensions + 1) ** -0.5


def equal_models(setting):
    """Pairs of runs of one skewed model that is a little off its fixed reference."""
    random, shape = np.random.default_rng(0), (setting.samples, setting.dimensions)

    def features(noise):
        return (noise + 0.15 * noise**2) * scales(setting.dimensions)

    def draw():
        own = random.normal(size=shape)
        shared = random.normal(size=(shape[0] // setting.group_size, shape[1])).repeat(setting.group_size, 0)
        return own if setting.group_size == 1 else (own + shared) / 2**0.5

    reference = Features(features(random.normal(size=(setting.reference, shape[1]))), CPU)
    for _ in range(setting.trials):
        first = draw()
        second = setting.correlation * first + (1 - setting.correlation**2) ** 0.5 * draw()
        yield [measured(setting, features(1.1 * noise + 0.2), reference) for noise in (first, second)]


def unlike_models(setting):
    """A narrow and a wide model. Both have a true FID of a quarter of the reference's variance."""
    random, spread = np.random.default_rng(0), scales(setting.dimensions)
    reference = Features(None, CPU)
    reference.mean, reference.covariance = torch.zeros(len(spread)).double(), torch.diag(torch.tensor(spread**2))
    for _ in range(setting.trials):
        rows = (width * spread * random.normal(size=(setting.samples, len(spread))) for width in (0.5, 1.5))
        yield [measured(setting, features, reference) for features in rows]


if __name__ == "__main__":
    torch.set_num_threads(1)
    settings = [Setting(**fields) for fields in json.loads(sys.argv[1])]
    pairs = [list((unlike_models if setting.unlike else equal_models)(setting)) for setting in settings]
    Path(sys.argv[2]).write_bytes(pickle.dumps(pairs))

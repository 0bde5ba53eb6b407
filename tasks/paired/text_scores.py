"""The scoring half of the text runtime: the retained PNG and its prompt, through scorers that stay loaded."""

from importlib import import_module, metadata
from typing import Any

import numpy as np
from PIL import Image

from runner.contract.measurements import IMAGE_NAME, Measurement, Outcome
from runner.contract.stages import Extraction
from tasks.device import open_device
from tasks.extraction.extractor import Item
from tasks.paired import artifact, require_finite
from tasks.stage import Stage

DISTRIBUTIONS = {"ImageReward": "image-reward", "t2v_metrics": "t2v-metrics"}


class TextScores:
    def __init__(self, stage: Stage, extractors: dict[str, Any]) -> None:
        device, specs = open_device(stage), {name: Extraction(**spec) for name, spec in extractors.items()}
        self._scorers = {name: import_module(spec.entry).load(stage, spec, device) for name, spec in specs.items()}
        self.models = {name: scorer.model.eval().requires_grad_(False) for name, scorer in self._scorers.items()}
        self.facts = {name: metadata.version(distribution) for name, distribution in DISTRIBUTIONS.items()}

    def __call__(self, measurement: Measurement) -> Outcome:
        with Image.open(artifact(measurement, IMAGE_NAME)) as image:
            pixels = np.asarray(image)
        metrics = {}
        for name, scorer in self._scorers.items():
            item = Item(measurement.label, (scorer.view(pixels),), measurement.case["prompt"])
            metrics[name] = require_finite(f"metrics.{name}", scorer([item])).item()
        return Outcome(metrics=metrics, context=[])


load = TextScores

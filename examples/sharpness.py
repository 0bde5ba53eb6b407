# /// script
# [tool.runner]
# summary = "Mean step between neighbouring pixels"
# direction = "higher"
# ///
"""Your own metric: `runner score generated/ --metrics examples/sharpness.py`."""

from typing import Any

import numpy as np


def score(samples: list[Any]) -> list[float]:
    """One number for each sample, in order. `sample.image` is an H×W×3 array of uint8."""
    return [float(np.abs(np.diff(sample.image.astype(float), axis=1)).mean()) for sample in samples]

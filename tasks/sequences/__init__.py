"""Forecasts and molecule rollouts from flow models over sequences.

The arithmetic keeps GenODE's dtypes and order of operations, because its anchors must replay to 1e-12.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Window:
    """One example: what the model sees, and what it should predict."""

    id: str
    # Windows that share it are not independent.
    group: str
    history: Floats
    target: Floats
